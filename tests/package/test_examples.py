"""Each example checks its own result against torch's. Most need the `frameworks` extra."""

import importlib.util
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from fastcollate import _system
from fastcollate._cli import info
from support import linux_only

EXAMPLES = Path(__file__).parents[2] / "examples"
NEEDS = {
    "image_classifier": ["PIL"],
    "resume_with_lightning": ["lightning"],
    "with_accelerate": ["accelerate"],
    "with_lightning": ["lightning"],
    "with_stateful_loader": ["torchdata"],
    "with_trainer": ["accelerate", "datasets", "transformers"],
}


def python(*arguments, succeeds=True):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=environment
    )
    assert (done.returncode == 0) == succeeds, done.stderr
    return done.stdout


def torchrun(*arguments, succeeds=True):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    return python("-m", "torch.distributed.run", *options, *arguments, succeeds=succeeds)


def test_every_example_is_run():
    with_torchrun = "data_parallel", "resume_data_parallel"
    assert {path.stem for path in EXAMPLES.glob("*.py")} == {*NEEDS, *with_torchrun}


@linux_only
@pytest.mark.parametrize("name", NEEDS)
@pytest.mark.slow
def test_example(name):
    if not all(map(importlib.util.find_spec, NEEDS[name])):
        pytest.skip("needs the frameworks extra")
    assert " identical " in python(EXAMPLES / f"{name}.py")


@linux_only
@pytest.mark.slow
def test_data_parallel():
    lines = sorted(torchrun(EXAMPLES / "data_parallel.py").splitlines())
    assert lines == [f"rank {rank}: 500 samples, identical weights" for rank in range(2)]


@linux_only
@pytest.mark.slow
def test_ranks_that_were_killed_go_on_with_the_same_losses(tmp_path):
    script = EXAMPLES / "resume_data_parallel.py"
    unbroken = sorted(torchrun(script, tmp_path / "unbroken").splitlines())
    torchrun(script, tmp_path / "broken", "--die-at=13", succeeds=False)
    resumed = sorted(torchrun(script, tmp_path / "broken").splitlines())
    assert len(unbroken) == 2 * 24
    assert resumed == unbroken[10:24] + unbroken[24 + 10 :]


@linux_only
@pytest.mark.slow
def test_ranks_share_the_machines_budgets():
    printed = torchrun("-m", "--", "fastcollate", "info", "--json")
    facts, _ = json.JSONDecoder().raw_decode(printed)
    assert facts["threads"] == min(max(1, _system.cpu_count() // 2), 16)
    assert facts["memory_limit_bytes"] == info.facts()["memory_limit_bytes"] // 2
