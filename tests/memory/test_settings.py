import os

import pytest
import torch

import fastcollate
from fastcollate import _system
from fastcollate._memory import settings
from support import linux_only, loader

GIB = 1 << 30
VERSION_2 = {
    "proc/self/cgroup": "0::/pod/app",
    "cgroup/pod/memory.max": 2 * GIB,
    "cgroup/pod/memory.current": GIB,
    "cgroup/pod/memory.stat": f"anon 1\ninactive_file {GIB // 2}",
    "cgroup/pod/app/memory.max": "max",
    "cgroup/pod/cpu.max": "max 100000",
    "cgroup/pod/app/cpu.max": "550000 100000",
}
VERSION_1 = {  # as in a container, which sees its own group at the top
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/",
    "cgroup/memory/memory.limit_in_bytes": 2 * GIB,
    "cgroup/memory/memory.usage_in_bytes": GIB,
    "cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB // 2}",
    "cgroup/cpu/cpu.cfs_quota_us": 550000,
    "cgroup/cpu/cpu.cfs_period_us": 100000,
}


@pytest.fixture(params=[VERSION_1, VERSION_2], ids=["v1", "v2"])
def container(request, tmp_path, monkeypatch):
    for name, text in (request.param | {"proc/meminfo": "MemAvailable: 99999999 kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(_system, "PROC", tmp_path / "proc")
    monkeypatch.setattr(_system, "CGROUP", tmp_path / "cgroup")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    fastcollate.configure()


def test_defaults_follow_the_cgroup(container):
    assert settings.share()[:2] == (6, GIB // 2)
    assert _system.available_memory() == 3 * GIB // 2


def test_local_ranks_share_the_defaults(container, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    fastcollate.configure()
    assert settings.share()[:2] == (3, GIB // 4)


def test_batch_beyond_the_cgroup_is_refused_before_the_kernel_kills(container):
    with pytest.raises(MemoryError):
        fastcollate.stack([torch.ones(1).expand(GIB // 2)])


def test_configure_keeps_what_it_is_not_given():
    default = settings.share()
    fastcollate.configure(threads=5)
    fastcollate.configure(memory_limit=123)
    assert settings.share()[:2] == (5, 123)
    fastcollate.configure()
    assert settings.share() == default


def own_share(samples):
    return settings.share()[:2]


@linux_only
@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_workers_divide_the_budgets(method):
    fastcollate.configure(threads=6, memory_limit=1000)
    shares = loader([0] * 8, collate_fn=own_share, multiprocessing_context=method)
    assert list(shares) == [(3, 500)] * 2
