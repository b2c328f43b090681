"""Everyday loaders that spend their time in libraries which we do not speed up.

Their goal is only that `optimize` costs nothing.
"""

import dataclasses
import os
import string
import tempfile
import wave
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from .image_peers import import_albumentations
from .images import NEEDS, folder
from .jobs import Loader, one_line, shuffled
from .workload import Workload, nbytes, worker_options

_WORKERS = 2
_NO_LOSS = 0.97
_IMAGE_BYTES = nbytes((3, 224, 224), torch.float32)
_SHARDS = 8
_TOKENS, _EMBEDDING = 128, 768
_SAMPLE_RATE, _LONGEST_SECONDS = 16_000, 6


class _AlbumentationsPhotos(Dataset[object]):
    def __init__(self) -> None:
        steps = import_albumentations()
        self.photos = folder("v1", "train", 0)[0]
        self.transform = steps.Compose(
            [
                steps.RandomResizedCrop(size=(224, 224)),
                steps.HorizontalFlip(),
                steps.RandomBrightnessContrast(),
                steps.Normalize(),
                import_module("albumentations.pytorch").ToTensorV2(),
            ],
            seed=0,  # It does not draw from the global random number generators.
        )

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, index: int) -> object:
        cv2 = import_module("cv2")
        path, label = self.photos.samples[index]
        image = cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2RGB)
        return self.transform(image=image)["image"], label


def _albumentations(batch_size: int) -> Loader:
    return shuffled(_AlbumentationsPhotos(), batch_size, _WORKERS)


def _webdataset(batch_size: int) -> Loader:
    library, photos = import_module("webdataset"), folder("v1", "train", 0)[0]
    shards = [os.path.join(photos.root, f"{number}.tar") for number in range(_SHARDS)]
    for first, shard in enumerate(shards):
        with open(shard, "wb") as file, library.TarWriter(file) as writer:
            for index in range(first, len(photos), _SHARDS):
                jpeg = Path(photos.samples[index][0]).read_bytes()
                writer.write({"__key__": str(index), "jpg": jpeg, "cls": index % 10})
    stream = (
        library.WebDataset(shards, shardshuffle=_SHARDS, seed=0)
        .shuffle(100, seed=0)  # Without a seed, it takes one from the clock.
        .decode("pil")
        .to_tuple("jpg", "cls")
        .map_tuple(photos.transform, int)
        .with_length(len(photos), silent=True)
    )
    stream.directory = photos.directory
    return DataLoader(stream, batch_size, num_workers=_WORKERS, **worker_options(_WORKERS))


def _generated_texts(count: int) -> list[str]:
    """Returns texts of 20 to 150 made-up words, whose frequencies follow Zipf's law."""
    draw, letters = np.random.default_rng(0), list(string.ascii_lowercase)
    words = np.array(["".join(draw.choice(letters, size)) for size in draw.integers(2, 10, 5000)])
    lengths = draw.integers(20, 151, count)
    return [" ".join(words[draw.zipf(1.2, length) % len(words)]) for length in lengths]


def _trained_tokenizer(texts: list[str]) -> Any:
    # Otherwise training starts threads, and each forked worker prints a warning about them.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    library = import_module("tokenizers")
    tokenizer = library.Tokenizer(library.models.BPE())
    tokenizer.pre_tokenizer = library.pre_tokenizers.ByteLevel()
    options = {"vocab_size": 4000, "special_tokens": ["[PAD]"], "show_progress": False}
    tokenizer.train_from_iterator(texts, library.trainers.BpeTrainer(**options))
    wrap = import_module("transformers").PreTrainedTokenizerFast
    return wrap(tokenizer_object=tokenizer, pad_token="[PAD]")


class _Texts(Dataset[object]):
    def __init__(self) -> None:
        self.texts = _generated_texts(4096)
        self.labels = [number % 2 for number in range(len(self.texts))]
        self.tokenizer = _trained_tokenizer(self.texts)

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> object:
        encoding = self.tokenizer(
            self.texts[index],
            max_length=_TOKENS,
            padding="max_length",
            truncation=True,
            return_tensors="pt",
        )
        return {
            "input_ids": encoding["input_ids"].flatten(),
            "attention_mask": encoding["attention_mask"].flatten(),
            "labels": torch.tensor(self.labels[index]),
        }


def _tokenizer(batch_size: int) -> Loader:
    return shuffled(_Texts(), batch_size, _WORKERS)


class _WavFiles(Dataset[object]):
    def __init__(self) -> None:
        self.directory, draw = tempfile.TemporaryDirectory(), np.random.default_rng(0)
        paths = [os.path.join(self.directory.name, f"{number}.wav") for number in range(256)]
        for path in paths:
            length = draw.integers(_SAMPLE_RATE, _LONGEST_SECONDS * _SAMPLE_RATE)
            with wave.open(path, "wb") as file:
                file.setparams((1, 2, _SAMPLE_RATE, 0, "NONE", ""))
                file.writeframes(draw.integers(-8000, 8000, length, np.int16).tobytes())
        self.paths = paths * 8

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> object:
        with wave.open(self.paths[index], "rb") as file:
            samples = np.frombuffer(file.readframes(file.getnframes()), np.int16)
        return torch.from_numpy(samples.astype(np.float32) / 32768), index % 10


def _pad_waveforms(samples: list[tuple[torch.Tensor, int]]) -> tuple[torch.Tensor, ...]:
    waveforms, labels = zip(*samples, strict=True)
    lengths = torch.tensor([len(each) for each in waveforms])
    return pad_sequence(list(waveforms), batch_first=True), lengths, torch.tensor(labels)


def _audio(batch_size: int) -> Loader:
    return shuffled(_WavFiles(), batch_size, _WORKERS, _pad_waveforms)


class _PickledSamples(Dataset[object]):
    def __init__(self) -> None:
        self.directory = tempfile.TemporaryDirectory()
        self.paths = [os.path.join(self.directory.name, f"{number}.pt") for number in range(1024)]
        for number, path in enumerate(self.paths):
            torch.save({"embedding": torch.rand(_EMBEDDING), "label": number % 10}, path)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> object:
        sample = torch.load(self.paths[index], weights_only=True)
        return sample["embedding"], sample["label"]


def _pickles(batch_size: int) -> Loader:
    return shuffled(_PickledSamples(), batch_size, _WORKERS)


def _everyday(
    name: str,
    what: str,
    loader: Callable[[int], Loader],
    batch_size: int = 64,
    sample_bytes: int = _IMAGE_BYTES,
    needs: tuple[str, ...] = (),
) -> Workload:
    description = f"{what}, {_WORKERS} workers, batch {{n}}"
    workload = one_line(
        f"everyday-{name}", description, batch_size, sample_bytes, loader, _NO_LOSS, footprint=12
    )
    return dataclasses.replace(workload, needs=needs)


def workloads() -> list[Workload]:
    return [
        _everyday(
            "albumentations",
            "cv2.imread, then a crop, flip, brightness and contrast by albumentations",
            _albumentations,
            needs=(*NEEDS, "albumentations", "cv2"),
        ),
        _everyday(
            "webdataset",
            "a webdataset stream of JPEGs in local tar files, with the ImageNet steps",
            _webdataset,
            needs=(*NEEDS, "webdataset"),
        ),
        _everyday(
            "tokenizer",
            f"a tokenizer called in __getitem__, padding to {_TOKENS} tokens",
            _tokenizer,
            batch_size=32,
            sample_bytes=nbytes((2 * _TOKENS + 1,), torch.int64),
            needs=("tokenizers", "transformers"),
        ),
        _everyday(
            "audio",
            f"WAV files of 1 to {_LONGEST_SECONDS} s, padded in the user's collate function",
            _audio,
            batch_size=32,
            sample_bytes=nbytes((_LONGEST_SECONDS * _SAMPLE_RATE,), torch.float32),
        ),
        _everyday(
            "pickles",
            "torch.load of a file of 3 kB for each sample",
            _pickles,
            sample_bytes=nbytes((_EMBEDDING,), torch.float32),
        ),
    ]
