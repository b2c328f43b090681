"""Workloads for padding and conversion."""

import importlib
from functools import partial

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from .._collate.api import Collate, pad
from .._collate.rules.stack import Stack
from .stacking import IMAGE
from .workload import OURS, Contender, Goal, Trial, Workload, bare_call, call, nbytes, tensors

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_PER_SAMPLE, _PER_BATCH = "convert each, default_collate", "stack, convert the batch"
_HUGGING_FACE = "DataCollatorWithPadding"


def _lengths(shortest: int, longest: int, count: int) -> list[int]:
    return list(map(int, np.random.default_rng(0).integers(shortest, longest + 1, count)))


def audio(count: int) -> list[torch.Tensor]:
    return [torch.rand(length, 80) + 1 for length in _lengths(200, 3000, count)]


def _tokens(count: int) -> list[torch.Tensor]:
    return [torch.randint(1, 30_000, (length,)) for length in _lengths(16, 512, count)]


def _token_lists(count: int) -> list[dict[str, list[int]]]:
    return [{"input_ids": t.tolist(), "attention_mask": [1] * len(t)} for t in _tokens(count)]


def _hugging_face(samples: list[list[int]]) -> Trial:
    tokenizers, transformers = map(importlib.import_module, ("tokenizers", "transformers"))
    model = tokenizers.models.WordLevel({"[PAD]": 0}, unk_token="[PAD]")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(model), pad_token="[PAD]"
    )
    return bare_call(transformers.DataCollatorWithPadding(tokenizer), samples)


def _normalized(images: torch.Tensor, mean: torch.Tensor, std: torch.Tensor) -> torch.Tensor:
    """Returns the normalised batch, made with one allocation and then changed in place."""
    chw = images.movedim(-1, -3).to(torch.float32, memory_format=torch.contiguous_format)
    return chw.div_(255).sub_(mean).div_(std)


def _convert_in_torch(each: bool, samples: list[torch.Tensor]) -> Trial:
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))
    convert = partial(_normalized, mean=mean, std=std)
    if each:
        return call(lambda images: default_collate(list(map(convert, images))), samples)
    return call(lambda images: convert(torch.stack(images)), samples)


def workloads() -> list[Workload]:
    in_torch = partial(pad_sequence, batch_first=True)
    padding = {OURS: partial(call, pad), "pad_sequence": partial(call, in_torch)}
    goals = (Goal(4, ("pad_sequence",)),)
    rule = Stack(permute=(2, 0, 1), scale=1 / 255, mean=MEAN, std=STD)
    lists: dict[str, Contender] = {OURS: partial(bare_call, pad), _HUGGING_FACE: _hugging_face}
    return [
        Workload(
            "pad-audio", "{n} x (200 to 3000, 80) float32", 128, 960_000, audio, padding, goals
        ),
        Workload("pad-tokens", "{n} x (16 to 512,) int64", 256, 4096, _tokens, padding, goals),
        Workload(
            "normalize",
            "{n} x (224, 224, 3) uint8 to normalised CHW float32",
            256,
            nbytes(IMAGE, torch.float32),
            partial(tensors, (224, 224, 3), torch.uint8),
            {
                OURS: partial(call, Collate(default=rule)),
                _PER_SAMPLE: partial(_convert_in_torch, True),
                _PER_BATCH: partial(_convert_in_torch, False),
            },
            (Goal(8, (_PER_SAMPLE,)), Goal(3, (_PER_BATCH,))),
        ),
        Workload(
            "pad-lists",
            "{n} dicts of token lists",
            64,
            8192,
            _token_lists,
            lists,
            (Goal(10, (_HUGGING_FACE,)),),
            needs=("transformers",),
        ),
    ]
