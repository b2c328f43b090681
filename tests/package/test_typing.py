"""Arguments that run also pass a user's type checker."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAM = Path(__file__).with_name("typed_program.py")


@pytest.mark.parametrize("part", ["rules", "collate_functions", "datasets", "tables", "loaders"])
def test_typed_program_runs(part, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(PROGRAM))[part]()


@pytest.mark.slow
@pytest.mark.timeout(900)  # with no cache, mypy reads all of torch
def test_typed_program_passes_strict_mypy():
    pytest.importorskip("mypy")
    done = subprocess.run(
        [sys.executable, "-m", "mypy", str(PROGRAM)],
        capture_output=True,
        text=True,
        cwd=ROOT,
        env=os.environ | {"MYPYPATH": "python"},
    )
    assert done.returncode == 0, done.stdout + done.stderr
