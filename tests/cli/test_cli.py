import dataclasses
import json
import os
import pickle
import subprocess
import sys

import pytest

from fastcollate import _core, _system
from fastcollate._bench import catalog, runner
from fastcollate._bench.workload import OURS
from fastcollate._cli import main

WORKLOADS = {workload.name: workload for workload in catalog.workloads()}


def test_info(capsys):
    assert main(["info"]) == 0
    assert _core.kernel() in capsys.readouterr().out
    main(["info", "--json"])
    assert {"threads", "huge_pages", "pinning_available"} <= json.loads(
        capsys.readouterr().out
    ).keys()


@pytest.mark.slow
def test_closed_output_ends_the_command_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing) as output:
        command = [sys.executable, "-m", "fastcollate", "info"]
        done = subprocess.run(command, stdout=output, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (1, b"")


@pytest.mark.slow
def test_bench_of_the_users_own_case(capsys):
    arguments = ["--shape", "3,64,64", "--dtype", "bfloat16", "--batch-size", "8", "--seconds", "0"]
    assert main(["bench", "--json", *arguments]) == 0
    (result,) = json.loads(capsys.readouterr().out)["workloads"]
    assert result["batch_bytes"] == 8 * 3 * 64 * 64 * 2
    assert result["contenders"][OURS]["our_speedup"] == 1
    assert all(contender["gb_per_second"] > 0 for contender in result["contenders"].values())


@pytest.mark.slow
def test_bench_prints_a_table(capsys):
    assert main(["bench", "tok*s", "--seconds", "0"]) == 0
    heading, columns, *contenders = capsys.readouterr().out.strip().splitlines()
    assert heading == "tokens: 32 x (512,) int64"
    assert "GB/s" in columns
    assert [line.split()[0] for line in contenders] == [OURS, "default_collate"]


@pytest.mark.parametrize(
    "arguments", [["--shape", "3,x"], ["--dtype", "nn"], ["--batch-size", "0"]]
)
def test_bench_refuses_bad_arguments(capsys, arguments):
    with pytest.raises(SystemExit):
        main(["bench", *arguments])
    assert "expected a" in capsys.readouterr().err


def test_bench_refuses_an_unknown_workload(capsys):
    assert main(["bench", "nothing"]) == 1
    assert "--list" in capsys.readouterr().err


def test_workload_shrinks_to_the_free_memory(monkeypatch):
    monkeypatch.setattr(_system, "available_memory", lambda: 1 << 30)
    assert WORKLOADS["features"].fitted().batch_size == 256


def test_failing_contender_is_reported():
    broken = dataclasses.replace(WORKLOADS["tokens"], contenders={OURS: int})
    with pytest.raises(runner.BenchmarkError, match="TypeError"):
        runner.measure(broken, [OURS], 0)


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_can_be_sent_to_a_process_and_names_its_baselines(name):
    workload = pickle.loads(pickle.dumps(WORKLOADS[name]))
    baselines = {baseline for goal in workload.goals for baseline in goal.baselines}
    assert baselines | {OURS} <= workload.contenders.keys()
