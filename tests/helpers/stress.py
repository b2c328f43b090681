"""Keeps, slices and drops batches while it forks, breaks out, restarts and kills workers.

Every batch that is held is checked against the checksum that it had on arrival.

    python tests/helpers/stress.py --batches 100000 --seed 0
"""

import argparse
import contextlib
import gc
import os
import random
import warnings
import zlib
from pathlib import Path

import numpy as np
import psutil
import torch

import fastcollate
from support import MODES, Forked, Numbered, descriptors, eventually, intact

MOST_HELD = 24


def checksum(array):
    return zlib.crc32(np.ascontiguousarray(array))


class Stress:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.held, self.children = [], []
        self.runs = [None, None]  # two loaders at once, each with its iterator
        self.batches = self.kills = 0

    def new_loader(self):
        choose = self.random.choice
        dataset = Numbered(choose([50, 400]), choose([4096, 5000, 8192, 30_000]))
        mode = dict(choose(list(MODES.values())))
        kind = fastcollate.DataLoader
        if mode:
            mode.update(persistent_workers=choose([False, True]), timeout=120)
        if mode.get("worker_method") is None and not mode.get("split_batches"):
            kind = choose([kind, torch.utils.data.DataLoader])
        if mode and "worker_method" not in mode:
            mode["multiprocessing_context"] = "fork"
        if kind is fastcollate.DataLoader and not mode.get("split_batches") and choose([0, 0, 1]):
            sampler = torch.utils.data.BatchSampler(range(len(dataset)), 8, False)
            return kind(fastcollate.BatchDataset(dataset), None, sampler=sampler, **mode)
        dataset = choose([dataset, fastcollate.BatchDataset(dataset)])
        return kind(dataset, choose([4, 8]), True, collate_fn=fastcollate.stack, **mode)

    def take(self, slot):
        if self.runs[slot] is None:
            self.runs[slot] = (source := self.new_loader()), iter(source)
        batch = next(self.runs[slot][1], None)
        if batch is None:
            self.break_out(slot)
            return
        assert intact(batch)
        self.batches += 1
        if self.random.random() < 0.2:
            data = batch[0]
            kept = self.random.choice([data, data[-1], data[:, 7::50], data.numpy(), batch[1]])
            self.held.append((kept, checksum(kept)))
        if len(self.held) > MOST_HELD:
            self.drop(slot)

    def drop(self, _):
        if self.held:
            kept, expected = self.held.pop(self.random.randrange(len(self.held)))
            assert checksum(kept) == expected

    def all_intact(self):
        return all(checksum(kept) == expected for kept, expected in self.held)

    def break_out(self, slot):
        if self.runs[slot]:
            source, self.runs[slot] = self.runs[slot][0], None
            self.runs[slot] = source, iter(source)

    def restart(self, slot):
        self.runs[slot] = None

    def fork(self, _):
        """The child checks what it inherited, long after this process has moved on."""
        self.children.append(Forked(self.all_intact))
        if len(self.children) > 2:
            assert self.children.pop(0).finish()

    def kill(self, slot):
        if not self.runs[slot] or not isinstance(self.runs[slot][0], fastcollate.DataLoader):
            return  # torch's own loader can hang on a lock that a killed worker holds
        if workers := getattr(self.runs[slot][1], "_workers", None):
            self.kills += 1
            (victim := self.random.choice(workers)).kill()
            victim.join()
            with contextlib.suppress(RuntimeError):
                assert all(map(intact, self.runs[slot][1]))
            self.break_out(slot)

    def empty_cache(self, _):
        fastcollate.empty_cache()

    def run(self, batches):
        actions = {
            self.take: 400,
            self.drop: 40,
            self.break_out: 3,
            self.restart: 4,
            self.fork: 2,
            self.kill: 3,
            self.empty_cache: 1,
        }
        goal = self.batches + batches
        while self.batches < goal:
            (action,) = self.random.choices(list(actions), list(actions.values()))
            action(self.random.randrange(len(self.runs)))
        assert self.all_intact()

    def settle(self):
        """Lets go of everything, and tells what the process still holds."""
        while self.children:
            assert self.children.pop().finish()
        self.held, self.runs = [], [None, None]
        gc.collect()
        fastcollate.empty_cache()
        assert eventually(lambda: not psutil.Process().children())
        return {
            "buffers": fastcollate.stats()["buffers"],
            "descriptors": descriptors(),
            "threads": len(os.listdir("/proc/self/task")),
            "mappings": len(Path("/proc/self/maps").read_text().splitlines()),
            "megabytes": psutil.Process().memory_info().rss >> 20,
        }


def main(batches, seed, stages=4):
    warnings.filterwarnings("ignore", "This DataLoader will create|fastcollate: starting")
    stress, readings = Stress(seed), []
    for _ in range(stages):
        stress.run(batches // stages)
        readings.append(stress.settle())
        print(f"{stress.batches} batches, {stress.kills} kills: {readings[-1]}", flush=True)
    # The C library keeps thread stacks and arenas for reuse, and stops at a few dozen.
    slack = {"buffers": 0, "descriptors": 4, "threads": 4, "mappings": 60, "megabytes": 60}
    assert readings[-1]["buffers"] == 0
    assert all(readings[-1][name] <= readings[0][name] + more for name, more in slack.items())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
