import dataclasses
import json
import os
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from fastcollate import _system
from fastcollate._bench import allocators, catalog, comparison, jobs, processes, report, runner
from fastcollate._bench.workload import LIMIT, OURS, TORCH, Entry

WORKLOADS = {workload.name: workload for workload in catalog.all_workloads()}
ROOT = Path(__file__).parents[2]


def measured(seconds, **more):
    return runner.Measurement(seconds, 0, 0, 0, 0, 0, 1, False, **more)


def tokens_summary(ours, default, tcmalloc):
    results = {
        Entry(OURS): measured(ours),
        Entry("default_collate"): measured(default),
        Entry("default_collate", "tcmalloc"): measured(tcmalloc),
    }
    return report.summarize(WORKLOADS["tokens"], results)


def test_workload_shrinks_to_the_free_memory(monkeypatch):
    monkeypatch.setattr(_system, "available_memory", lambda: 1 << 30)
    assert WORKLOADS["features"].fitted().batch_size == 256


@pytest.mark.slow
def test_failing_contender_is_reported():
    broken = dataclasses.replace(WORKLOADS["tokens"], contenders={OURS: int})
    with pytest.raises(runner.BenchmarkError, match="TypeError"):
        runner.measure(broken, [Entry(OURS)], 0)


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_can_be_sent_to_a_process_and_names_its_baselines(name):
    workload = pickle.loads(pickle.dumps(WORKLOADS[name]))
    baselines = {baseline for goal in workload.goals for baseline in goal.baselines}
    assert {OURS, *baselines} <= workload.contenders.keys()


@pytest.mark.parametrize(
    ("name", "untuned"),
    [("images", {OURS, LIMIT}), ("epoch-images", {OURS}), ("train-forecaster", set())],
)
def test_torch_and_the_peers_run_under_each_allocator(name, untuned):
    workload = WORKLOADS[name]
    entries = [entry for group in workload.groups(["tcmalloc"]) for entry in group]
    expected = [Entry(each) for each in workload.contenders]
    expected += [Entry(each, "tcmalloc") for each in workload.contenders.keys() - untuned]
    assert sorted(entries) == sorted(expected)


@pytest.mark.slow
@pytest.mark.parametrize("allocator", allocators.available())
def test_allocator_setting_reaches_the_contenders_process(allocator):
    before = dict(os.environ)
    with runner.Runner(WORKLOADS["single"], Entry("default_collate", allocator)) as contender:
        contender.wait_for_data()  # which raises if a library did not load
        variables = Path(f"/proc/{contender._pid}/environ").read_text().split("\0")
    assert {f"{k}={v}" for k, v in allocators.environment(allocator).items()} <= set(variables)
    assert dict(os.environ) == before


def test_missing_allocators_are_named_with_the_reason(monkeypatch, tmp_path):
    monkeypatch.setattr(allocators, "_library", lambda _: None)
    (tmp_path / "enabled").write_text("always madvise [never]")
    monkeypatch.setattr(allocators, "_KERNEL_SETTING", tmp_path / "enabled")
    note = report.allocator_note(report.allocator_facts(allocators.available()))
    assert note.startswith("No tuned baselines. Not available: ")
    assert all(f"{name} (" in note for name in ("huge pages", "tcmalloc", "jemalloc"))


@pytest.mark.parametrize(("tcmalloc", "winner", "gain"), [(2, "tcmalloc", 2), (9, "default", 8)])
def test_tuned_is_the_fastest_allocator_even_if_that_is_the_default(tcmalloc, winner, gain):
    summary = tokens_summary(1, 8, tcmalloc)
    assert summary["contenders"]["default_collate"]["tuned"]["allocator"] == winner
    (goal,) = summary["goals"]
    assert (goal["goal"], goal["ratio"], goal["tuned_ratio"]) == (0.9, 8, gain)


def test_table_leaves_a_huge_ratio_to_the_json():
    summary = tokens_summary(1e-3, 17, 2e-3)
    assert summary["contenders"]["default_collate"]["our_speedup"] == 17_000
    assert [line.split()[-1] for line in report.table(summary).splitlines()[3:]] == [
        ">100x",
        "2.00x",
    ]


def test_overview_has_both_gains_of_each_workload():
    _, first, second = report.overview(
        [tokens_summary(1, 8, 2), tokens_summary(2, 1, 3)]
    ).splitlines()
    assert first.split() == ["tokens", "8.00x", "2.00x", "default_collate"]
    assert second.split() == ["tokens", "0.50x", "0.50x", "default_collate"]


def test_default_run_shows_everyday_loaders_and_needs_no_extra():
    chosen = [WORKLOADS[name] for name in catalog.DEFAULT_NAMES]
    assert sum(workload.checks_batches for workload in chosen) >= 3
    assert not any(workload.needs for workload in chosen)


def test_gain_at_the_step_limit_is_five_percent():
    step = report.step_limit(10, 2, overlapped=False)
    assert (step + 10) / (step + 2) == pytest.approx(1.05)
    step = report.step_limit(10, 2, overlapped=True)
    assert max(step, 10) / max(step, 2) == pytest.approx(1.05)
    assert report.step_limit(10, 9.9, overlapped=True) == 0


def test_training_runs_with_different_losses_are_refused():
    results = {Entry(OURS): measured(1, losses=(2, 1)), Entry(TORCH): measured(1, losses=(2, 1.1))}
    with pytest.raises(runner.BenchmarkError, match=r"losses of torch's DataLoader differ"):
        comparison.check_losses("run", results)


@pytest.fixture
def compare_untimed(monkeypatch):
    """Compares torch's shuffled batches of 0 to 7 with ours of the given samples."""
    monkeypatch.setattr(processes, "launcher", lambda *_: processes.Children())
    monkeypatch.setattr(runner, "measure", lambda _, group, *__: dict.fromkeys(group, measured(1)))

    def compare(name, samples):
        loader, ours = partial(jobs.shuffled, list(range(8))), partial(jobs.over, samples)
        workload = jobs.one_line(name, "", 2, 8, loader, 1, others={OURS: ours})
        return comparison.compare(workload, [], 0)

    return compare


def test_differing_batch_fails_the_benchmark(compare_untimed):
    name = "everyday-numbers"
    with pytest.raises(runner.BenchmarkError, match=rf"{name}: .* expected 7 at .*, got 70 at"):
        compare_untimed(name, [*range(7), 70])


def test_equal_shuffled_batches_pass_the_benchmarks_check(compare_untimed):
    results = compare_untimed("everyday-numbers", list(range(8)))
    assert results.keys() == {Entry(OURS), Entry(TORCH)}


@pytest.mark.slow
def test_forecaster_learns_the_same_from_either_loader():
    workload, runs = WORKLOADS["train-forecaster"], []
    for contender in workload.contenders.values():
        trial = contender(workload.data(4096))
        with torch.random.fork_rng(devices=[]):
            trial.step()
        runs.append(trial.training())
    ours, theirs = runs
    assert ours.losses == theirs.losses
    assert ours.losses[-1] < ours.losses[0]


@pytest.mark.slow
def test_publishing_resumes_from_the_saved_results(tmp_path):
    page, saved = tmp_path / "README.md", tmp_path / "results.json"
    page.write_text(
        "<!-- times tokens tiny -->\nstale\n<!-- end -->\n| A <!-- tokens --> | stale | stale |\n"
    )
    shared = {"machine": {"torch": "2.4"}, "allocators": {}}
    saved.write_text(json.dumps(shared | {"workloads": [tokens_summary(1, 8, 2)]}))
    command = [sys.executable, ROOT / "bench/publish.py", "tokens", "--save", saved]
    output = subprocess.check_output([*command, "--root", tmp_path], text=True)
    assert "still to measure: tiny" in output
    text = page.read_text("utf-8")
    assert text.count("| 8.00\N{MULTIPLICATION SIGN} | 2.00\N{MULTIPLICATION SIGN} |") == 2
    assert "stale" not in text
