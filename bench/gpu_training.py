"""Times training on a GPU with torch's loader, with ours, and with no loader at all.

Each contender gets a fresh process, which is bound to a number of cores and runs every job in turn.
One line of JSON is printed for each job and core count. It has the median seconds for a step, and
each loader's share of the speed that the model reaches alone. Torch's loader is tried with several
worker counts. Ours must give the same batch as torch's with as many workers.
"""

import argparse
import itertools
import json
import math
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import datasets, models, transforms

import fastcollate
from fastcollate._bench import images

ALONE, TORCH, OURS, CACHED = "model alone", "torch", "fastcollate", "fastcollate, cache"
TABLE = "mlp-table"
IMAGE_JOBS = [
    f"{model}-{data}"
    for model in ("resnet50", "resnet18")
    for data in ("imagenet", "trivial", "handwritten")
]
_DISTINCT_BATCHES = 8  # The image files fill this many, and are then read again.
_ROUNDS = 3
_TABLE_STEPS = 25  # The MLP takes this many steps for each one of a ResNet.
_FEATURES, _CLASSES = 32, 10


class Contender(NamedTuple):
    name: str
    workers: int
    jobs: list[str]


class Photos(Dataset):
    def __init__(self, root, transform):
        self.root, self.transform = root, transform
        self.frame = pd.DataFrame({"name": sorted(os.listdir(root)), "label": 0})

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        row = self.frame.iloc[index]
        image = Image.open(os.path.join(self.root, row["name"])).convert("RGB")
        return self.transform(image), row["label"]


class Table(Dataset):
    def __init__(self):
        self.x = torch.rand(100_000, _FEATURES).double().numpy()
        self.y = torch.randint(_CLASSES, (len(self.x),)).numpy()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return torch.tensor(self.x[index], dtype=torch.float32), torch.tensor(self.y[index])


def write_photos(root, count):
    """Saves JPEGs of about 110 kB, dated early enough for the cache to keep them."""
    source, _ = images.large_jpegs(0)
    (root / "photos").mkdir()
    for number, (path, _) in zip(range(count), itertools.cycle(source.samples)):
        copy = shutil.copy(path, root / "photos" / f"{number}.jpg")
        os.utime(copy, (time.time() - 60,) * 2)


def make_dataset(job, root):
    if job == TABLE:
        return Table()
    transform = images.transform_of("v1", "train")
    if job.endswith("trivial"):
        transform.transforms.insert(2, transforms.TrivialAugmentWide())
        transform.transforms.append(transforms.RandomErasing(0.1))
    if job.endswith("handwritten"):
        return Photos(str(root / "photos"), transform)
    return datasets.ImageFolder(root, transform)


def make_loader(job, contender, root, options):
    dataset = make_dataset(job, root)
    loader = DataLoader(
        dataset,
        256 if job == TABLE else options.batch_size,
        sampler=RandomSampler(dataset, num_samples=10**9),
        num_workers=contender.workers,
        multiprocessing_context="fork" if contender.workers else None,
        pin_memory=options.device == "cuda",
    )
    if contender.name in (OURS, CACHED):
        return fastcollate.optimize(loader, cache="1GB" if contender.name == CACHED else None)
    return loader


def make_step(job, device):
    """Returns a function that takes one step on a batch, and returns the loss without waiting."""
    if job == TABLE:
        layout = torch.preserve_format
        hidden = nn.Linear(_FEATURES, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()
        model = nn.Sequential(*hidden, nn.Linear(256, _CLASSES)).to(device)
    else:
        layout = torch.channels_last
        model = models.get_model(job.partition("-")[0]).to(device, memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)

    def step(batch):
        inputs, labels = (each.to(device, non_blocking=True) for each in batch)
        # Most CPUs emulate bfloat16, which would make a rehearsal take hours.
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = nn.functional.cross_entropy(model(inputs.to(memory_format=layout)), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    return step


def time_job(job, contender, root, options):
    """Returns the median seconds for a step, and a checksum of the last batch of the warm-up."""
    torch.manual_seed(0)
    batches = iter(make_loader(job, contender, root, options))
    step, first = make_step(job, options.device), next(batches)
    for _ in range(2):
        step(first).item()
    if contender.name == ALONE:
        batches = itertools.repeat([each.to(options.device) for each in first])
    # This fills the cache, and uses up what the workers loaded while the model warmed up.
    for _ in range(max(_DISTINCT_BATCHES, 2 * contender.workers)):
        last = next(batches)
    # Workers deliver in bursts, so a round takes the same number of batches from each.
    burst = max(contender.workers, 1)
    steps = burst * math.ceil(options.steps * (_TABLE_STEPS if job == TABLE else 1) / burst)
    rounds = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        for batch in itertools.islice(batches, steps):
            loss = step(batch)
        loss.item()
        rounds.append((time.perf_counter() - start) / steps)
    return statistics.median(rounds), [zlib.crc32(each.cpu().numpy()) for each in last]


def time_contender(contender, root, options):
    torch.backends.cudnn.benchmark = True
    return {job: time_job(job, contender, root, options) for job in contender.jobs}


def contenders_for(cores):
    """Ours has one worker for each core on images, and none on the table."""
    every_job = [*IMAGE_JOBS, TABLE]
    return [
        Contender(ALONE, 0, every_job),
        Contender(TORCH, 0, [TABLE]),
        *(Contender(TORCH, count, every_job) for count in {cores * 3 // 4 or 1, cores}),
        Contender(OURS, 0, [TABLE]),
        Contender(OURS, cores, IMAGE_JOBS),
        Contender(CACHED, cores, IMAGE_JOBS),
    ]


def summarize(job, results):
    """`results` maps each contender's name and worker count to what `time_job` returned."""
    fastest = {}
    for (name, workers), (seconds, checksum) in sorted(results.items(), key=lambda item: item[1]):
        if name in (OURS, CACHED) and checksum != results[TORCH, workers][1]:
            sys.exit(f"{job}: a batch of {name} differs from torch's")
        fastest.setdefault(name, {"seconds": seconds, "workers": workers})
    limit = fastest[ALONE]["seconds"]
    return {name: each | {"share": limit / each["seconds"]} for name, each in fastest.items()}


def compare(cores, root, options):
    results = {}
    for contender in contenders_for(cores):
        print(f"{cores} cores: {contender.name}, {contender.workers} workers", file=sys.stderr)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            timed = process.submit(time_contender, contender, root, options).result()
        for job, result in timed.items():
            results.setdefault(job, {})[contender.name, contender.workers] = result
    for job, each in results.items():
        print(json.dumps({"job": job, "cores": cores, **summarize(job, each)}), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda", help="the CPU is for a rehearsal")
    add("--cores", type=int, nargs="+", default=[4, 16], help="the core counts to run on")
    add("--batch-size", type=int, default=128, help="of the image jobs")
    add("--steps", type=int, default=8, help="the least number of steps in a round")
    options = parser.parse_args()
    available = sorted(os.sched_getaffinity(0))
    if max(options.cores) > len(available):
        parser.error(f"this machine has {len(available)} cores; pass --cores")
    with tempfile.TemporaryDirectory() as root:
        write_photos(Path(root), _DISTINCT_BATCHES * options.batch_size)
        for cores in options.cores:
            os.sched_setaffinity(0, available[:cores])  # The contenders inherit this.
            compare(cores, Path(root), options)


if __name__ == "__main__":
    main()
