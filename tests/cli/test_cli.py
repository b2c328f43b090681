import json
import os
import subprocess
import sys

import pytest

from fastcollate import _core
from fastcollate._bench import allocators, catalog
from fastcollate._bench.workload import OURS
from fastcollate._cli import main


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
    assert main(["bench", "--json", "--no-tuned", *arguments]) == 0
    (result,) = json.loads(capsys.readouterr().out)["workloads"]
    assert result["batch_bytes"] == 8 * 3 * 64 * 64 * 2
    assert result["contenders"][OURS]["our_speedup"] == 1
    assert all(contender["gb_per_second"] > 0 for contender in result["contenders"].values())


@pytest.mark.slow
def test_bench_prints_a_table(capsys):
    assert main(["bench", "tok*s", "--seconds", "0"]) == 0
    table, note = capsys.readouterr().out.strip().split("\n\n")
    heading, columns, *contenders = table.splitlines()
    assert heading == "tokens: 32 x (512,) int64"
    assert "GB/s" in columns
    assert "goal" not in table
    tuned = ["default_collate,"] * bool(allocators.available())
    assert [line.split()[0] for line in contenders] == [OURS, "default_collate", *tuned]
    assert all(name in note for name in ("huge pages", "tcmalloc", "jemalloc"))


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


def test_bench_skips_a_workload_and_says_what_it_needs(capsys, monkeypatch):
    monkeypatch.setattr(catalog, "_has", lambda need: False)
    assert main(["bench", "job-graphs", "--json"]) == 0
    output = capsys.readouterr()
    assert "skipped job-graphs: needs torch_geometric" in output.err
    results = json.loads(output.out)
    assert results["workloads"] == []
    assert results["skipped"] == {"job-graphs": "needs torch_geometric"}
