"""What `tune` decides from given timings, and what real trials leave behind.

How close it gets to the best settings depends on timing, so the benchmarks measure that.
"""

import itertools
import json
import queue
import random
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from torch.utils import data as stock

import fastcollate
from fastcollate import CollateError, DataLoader, _system, tune
from fastcollate._cli import main
from fastcollate._loader.config import LoaderConfig
from fastcollate._tuning import auto, cost, isolation, trial
from fastcollate._tuning.cost import Cost
from fastcollate._tuning.under_test import LoaderUnderTest
from support import MODES, Numbered, NumberedStream, assert_same, helpers, intact, linux_only, modes

pytestmark = pytest.mark.slow

LINES = None


@pytest.fixture
def machine(monkeypatch):
    """Replaces the trials with a model of a machine, and records them."""

    class Machine:
        def __init__(self):
            self.cpus, self.compute, self.wait, self.startup = 8, 0.1, 0.0, 0.01
            self.serial, self.nbytes, self.tried = 0.001, 1000, []

        def run(self, tested, settings, *_):
            self.tried.append(settings)
            count, cost = settings.workers, self.compute + self.wait
            cores = 1 if settings.method == "thread" else self.cpus
            pace = max(cost / count, self.compute / cores, self.serial) if count else cost
            startup = count * self.startup * (settings.method != "thread")
            busy = pace * (tested.batches or 100)
            return trial.Timing(startup, pace, busy + startup, busy + startup / 10, 0, 0)

        def cost(self, _):
            total = self.compute + self.wait
            return Cost(total, total / 100, self.nbytes, self.compute / total)

    model = Machine()
    monkeypatch.setattr(trial, "run", model.run)
    monkeypatch.setattr(LoaderUnderTest, "measure", model.cost)
    monkeypatch.setattr(_system, "cpu_count", lambda: model.cpus)
    monkeypatch.setattr(_system, "cpuset_size", lambda: model.cpus)
    return model


@pytest.mark.parametrize(
    ("facts", "workers"),
    [
        ({}, 8),
        ({"cpus": 3}, 3),
        ({"cpus": 48, "startup": 0.0}, 48),
        ({"cpus": 32, "serial": 0.025}, 4),
        ({"cpus": 2, "compute": 0.001, "wait": 0.1}, 16),
        ({"compute": 0.0005}, 0),
        ({"startup": 2000}, 0),
    ],
)
def test_finds_the_best_count_in_few_trials(machine, facts, workers):
    vars(machine).update(facts)
    assert tune(DataLoader(range(960))).best["num_workers"] == workers
    assert len(machine.tried) <= 12


def test_local_ranks_share_the_cpus(machine, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    tune(DataLoader(range(960)))
    assert max(settings.workers for settings in machine.tried) == 2


@pytest.mark.parametrize(("length", "persistent"), [(16, True), (100_000, False)])
def test_start_up_counts_for_the_real_epoch_length(machine, length, persistent):
    machine.startup = 0.1
    assert tune(DataLoader(range(length))).best["persistent_workers"] == persistent


def test_memory_limit_is_never_tried_past(machine):
    machine.nbytes = 1 << 30
    report = tune(DataLoader(range(960)), memory_limit=10 << 30)
    assert report.best == {"num_workers": 4, "persistent_workers": False, "prefetch_factor": 1}
    assert all(each["memory_bytes"] <= 10 << 30 for each in report.trials)
    assert "memory limit" in str(report)


def test_threads_only_if_allowed(machine):
    vars(machine).update(compute=0.0001, wait=0.1, startup=1)
    source = stock.DataLoader(range(96), num_workers=1, multiprocessing_context="spawn")
    tune(source)
    assert {settings.method for settings in machine.tried} == {"multiprocessing"}
    best = tune(source, allow_threads=True).best
    assert best["worker_method"] == "thread"
    assert DataLoader(range(96), **{"multiprocessing_context": "spawn"} | best).num_workers > 8


def test_best_undoes_arguments_that_need_workers(machine):
    machine.compute = 0.0005
    options = MODES["split"] | {"timeout": 5, "persistent_workers": True}
    best = tune(DataLoader(range(96), **options)).best
    assert len(list(DataLoader(range(96), **options | best))) == 96


class Whole(stock.IterableDataset):
    def __iter__(self):
        return iter(range(50))


class Sharded(Whole):
    def __iter__(self):
        worker = stock.get_worker_info()
        return iter(range(worker.id, 50, worker.num_workers) if worker else range(50))


@pytest.mark.parametrize(("dataset", "workers"), [(Whole(), 1), (Sharded(), 8)])
def test_never_picks_workers_that_would_duplicate_a_stream(machine, dataset, workers):
    machine.compute = 1.0
    machine.startup = 0
    assert DataLoader(dataset, num_workers="auto").num_workers <= 1
    tune(DataLoader(dataset))
    assert max(settings.workers for settings in machine.tried) == workers


def test_auto_decides_once_and_changes_only_the_count(machine):
    source = DataLoader(Numbered(), 2, num_workers="auto")
    assert not machine.tried
    assert source.num_workers == vars(source)["num_workers"] == 8
    assert {(s.method, s.prefetch) for s in machine.tried} == {("multiprocessing", 2)}
    machine.tried.clear()
    assert all(map(intact, source))
    assert (source.persistent_workers, source.prefetch_factor, machine.tried) == (False, 2, [])


@pytest.mark.parametrize("options", [{}, {"persistent_workers": True}, {"timeout": 9}])
def test_auto_keeps_a_worker_for_arguments_that_need_one(machine, options):
    machine.compute = 1e-6
    source = DataLoader(range(9), num_workers="auto", **options)
    assert len(list(source)) == 9
    assert source.num_workers == len(options)


class Noisy(stock.Dataset):
    def __init__(self):
        self.own, self.calls, self.handle = np.random.default_rng(0), [], None

    def __len__(self):
        return 400

    def __getitem__(self, index):
        self.calls.append(index)
        self.handle = "open"
        time.sleep(0.0002)
        return index, random.random(), np.random.rand(), torch.rand(1), self.own.random()


class Counting:
    def __init__(self):
        self.epoch, self.order, self.shuffler = 0, [list(range(400))], random.Random(0)

    def __iter__(self):
        self.epoch += 1
        self.shuffler.shuffle(self.order[0])
        return iter(self.order[0][self.epoch :])


@pytest.mark.parametrize("own_sampler", [False, True])
@pytest.mark.parametrize("how", ["tune", "auto"])
@pytest.mark.parametrize("forks", sorted({False, isolation.CAN_FORK}))
def test_loader_and_random_state_stay_as_found(how, own_sampler, forks, monkeypatch):
    monkeypatch.setattr(isolation, "CAN_FORK", forks)
    monkeypatch.setattr(auto, "SECONDS", 1)

    def first_epoch(tuned):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        order = {"sampler": Counting()} if own_sampler else {"shuffle": True}
        workers = "auto" if tuned and how == "auto" else 0
        source = DataLoader(Noisy(), 8, generator=torch.Generator(), num_workers=workers, **order)
        if workers:
            assert source.num_workers >= 0
            source.num_workers = 0
        elif tuned:
            tune(source, seconds=1.5, allow_threads=True)
        assert (source.dataset.calls, source.dataset.handle) == ([], None)
        return list(source)

    before = helpers()
    assert_same(first_epoch(True), first_epoch(False))
    assert helpers() <= before


class Holding(stock.IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return iter(self.source() if callable(self.source) else self.source)


def closure_over(items):
    return lambda: items


def filled_queue(items):
    waiting = queue.SimpleQueue()
    for item in (*items, None):
        waiting.put(item)
    return lambda: iter(waiting.get, None)


@pytest.mark.parametrize(
    "make",
    [
        lambda items: {"dataset": Holding(items)},
        lambda items: {"dataset": Holding(closure_over(items))},
        lambda items: {"dataset": stock.ChainDataset([Holding(filled_queue(items))])},
        lambda items: {"dataset": range(9), "sampler": items},
        lambda items: {"dataset": range(9), "batch_sampler": ([i] for i in items)},
    ],
)
@linux_only
def test_one_shot_iterator_is_not_eaten(make):
    source = DataLoader(**make(iter(range(9))), num_workers="auto")
    tune(source, seconds=1)
    assert torch.cat(list(source)).tolist() == list(range(9))


@modes("inline", "split", "threads")
def test_report_of_real_trials(mode, capsys):
    report = tune(DataLoader(Noisy(), 16, **mode), seconds=2)
    printed, progress = capsys.readouterr()
    assert printed.strip() == str(report)
    assert "tune: 0 workers" in progress
    assert printed.count("<- best") == 1
    assert f"num_workers={report.best['num_workers']}" in printed
    assert "Collation is not the bottleneck" in printed or report.breakdown["transfer"] > 0
    startup, *each_batch = report.breakdown.values()
    (best,) = (each for each in report.trials if each["arguments"] == report.best)
    assert startup + 25 * sum(each_batch) == pytest.approx(best["seconds"])
    assert report.batches == 25


def test_stream_is_timed_to_its_end():
    report = tune(DataLoader(Sharded(), 10), seconds=2)
    assert report.batches == 5


class Slow(Numbered):
    pause = 0.01

    def __getitem__(self, index):
        time.sleep(self.pause)
        return index


def test_batches_too_slow_for_the_budget_are_cut_short():
    report = tune(DataLoader(Slow(100_000), 10_000), seconds=2)
    assert report.trials[0]["seconds"] >= 1000
    assert "Collation is not the bottleneck" in str(report)


@linux_only
def test_sample_slower_than_the_whole_budget(monkeypatch):
    monkeypatch.setattr(Slow, "pause", 1000)
    monkeypatch.setattr(auto, "SECONDS", 0.1)
    with pytest.raises(CollateError, match="more seconds"):
        tune(DataLoader(Slow()), seconds=0.1)
    assert DataLoader(Slow(), num_workers="auto").num_workers >= 1


def test_threads_that_fail_are_left_out():
    source = DataLoader(Slow(), worker_init_fn=lambda _: stock.get_worker_info().dataset)
    report = tune(source, seconds=30, allow_threads=True)
    assert "Threads failed with AttributeError" in str(report)
    assert "worker_method" not in report.best


def count_in_a_worker(_):
    return len(list(DataLoader(Slow(9), num_workers="auto")))


def test_auto_inside_a_worker():
    assert list(DataLoader([0], num_workers=1, collate_fn=count_in_a_worker)) == [9]


@linux_only
def test_stream_over_a_global_file_is_not_eaten(tmp_path, monkeypatch):
    class Lines(stock.IterableDataset):
        def __iter__(self):
            return map(int, LINES)

    (tmp_path / "lines").write_text("1\n2\n")
    with (tmp_path / "lines").open() as file:
        monkeypatch.setitem(globals(), "LINES", file)
        assert list(DataLoader(Lines(), None, num_workers="auto")) == [1, 2]


def test_collate_that_needs_whole_batches():
    def fixed(samples):
        return torch.tensor(samples).view(2, 8)

    assert tune(DataLoader(range(64), 16, collate_fn=fixed), seconds=1).batches == 4


@pytest.mark.parametrize(
    ("source", "options", "reason"),
    [
        ([1], {}, "expected a DataLoader"),
        (DataLoader([]), {}, "empty"),
        (DataLoader(Holding([])), {}, "empty"),
        (DataLoader([1]), {"seconds": 0}, "seconds"),
        (DataLoader([1]), {"memory_limit": "1GB"}, "memory_limit"),
    ],
)
def test_bad_input(source, options, reason):
    with pytest.raises(CollateError, match=reason):
        tune(source, **options)


@pytest.mark.parametrize("dataset", [[], Holding([])])
def test_auto_on_an_empty_dataset(dataset):
    assert list(DataLoader(dataset, num_workers="auto")) == []


def test_dataset_that_only_works_in_a_worker():
    report = tune(DataLoader(NumberedStream(), 4, num_workers=2), seconds=2)
    assert min(each["arguments"]["num_workers"] for each in report.trials) == 1
    assert len(list(DataLoader(NumberedStream(), 4, num_workers="auto"))) >= 24


def test_error_of_the_dataset_is_raised_by_tune_and_left_to_the_epoch_by_auto():
    source = DataLoader([None] * 4, num_workers="auto")
    with pytest.raises(CollateError, match="drop_none"):
        tune(source)
    batches = iter(source)
    with pytest.raises(CollateError, match="drop_none"):
        next(batches)


SCRIPT = """
import argparse, torch
argparse.ArgumentParser().parse_args()
print("noise")
loader = torch.utils.data.DataLoader(range(64), 8)
def make(): return loader
if __name__ == "__main__":
    raise SystemExit("trained")
"""


@pytest.mark.parametrize("location", ["job.py:loader", "job:make"])
def test_command(tmp_path, location):
    (tmp_path / "job.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "fastcollate", "tune", location, "--json", "--seconds", "1"]
    report = json.loads(subprocess.check_output([*command, "--memory-limit", "2GiB"], cwd=tmp_path))
    assert report["best"] in [each["arguments"] for each in report["trials"]]
    assert report["batches"] == 8


@pytest.mark.parametrize(
    ("location", "reason"),
    [("x", "NAME"), ("no.py:x", "no file"), ("no.such:x", "no module"), ("json:x", "no 'x'")],
)
def test_command_explains_what_it_cannot_find(location, reason, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "argv", [])
    assert main(["tune", location]) == 1
    assert reason in capsys.readouterr().err


def test_advice_is_a_line_that_works(monkeypatch):
    def timed(tested, *_):
        seconds = 1 if type(tested.config.dataset) is stock.TensorDataset else 0.25
        return trial.Timing(0, seconds, seconds, seconds, 0, 0)

    monkeypatch.setattr(trial, "run", timed)
    names = {"loader": stock.DataLoader(stock.TensorDataset(torch.arange(64)), 8)}
    report = tune(names["loader"])
    assert "optimize(loader)  # 4.0 times as fast" in report.advice in str(report)
    assert "fastcollate.stack`: 1.00 times" in str(report)
    exec(f"import fastcollate; {report.advice}", names)
    assert type(names["loader"]) is DataLoader


def test_fallbacks_and_a_collate_function_that_dominates_are_named():
    def slow_collate(samples):
        time.sleep(0.005)
        return samples

    dataset = fastcollate.ArrayDataset(torch.arange(64))
    printed = str(tune(DataLoader(dataset, 8, collate_fn=slow_collate), seconds=1))
    assert "slow_collate, dominates" in printed
    assert "slower paths: batch not built in place" in printed
    assert "slower paths" not in str(tune(DataLoader(dataset, 8), seconds=1))


def test_memory_of_a_batch_of_the_users_class_is_counted():
    class Batch:
        __slots__ = "itself", "parts"

        def __init__(self, _):
            self.parts, self.itself = {"x": [torch.ones(1 << 20)]}, self

    report = tune(DataLoader(range(64), 8, collate_fn=Batch), seconds=5)
    assert report.trials[0]["memory_bytes"] == 2 * (4 << 20)


def test_batches_that_cannot_leave_a_worker_get_none(caplog):
    def unpicklable(samples):
        time.sleep(0.005)
        return lambda: samples

    source = DataLoader(range(64), 8, collate_fn=unpicklable, num_workers="auto")
    report = tune(source, seconds=5)
    assert report.best["num_workers"] == 0
    assert "Processes failed with" in str(report)
    assert len(list(source)) == 8
    assert "workers failed with" in caplog.text


@pytest.mark.parametrize("waits", [False, True])
def test_coarse_cpu_clock_tells_work_from_waiting(waits, monkeypatch):
    def load(samples):
        end = clock() + 0.001
        time.sleep(0.001 * waits)
        while not waits and clock() < end:
            pass

    clock = time.process_time
    monkeypatch.setattr(cost, "_CPU_TICK", 1 / 64)
    monkeypatch.setattr(time, "process_time", lambda: int(clock() * 64) / 64)
    if not waits:  # so that other processes cannot make it seem to wait
        monkeypatch.setattr(time, "perf_counter", clock)
    config = LoaderConfig.of(DataLoader(range(9), collate_fn=load), num_workers=0)
    assert (cost.measure_here(config, itertools.repeat([0]), 1)[0].busy < 0.8) == waits
