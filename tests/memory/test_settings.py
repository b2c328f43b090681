import os
import sys

import psutil
import pytest
import torch

import fastcollate
from fastcollate import _ranks, _system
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
    if sys.platform != "linux":
        pytest.skip("needs cgroups")
    for name, text in (request.param | {"proc/meminfo": "MemAvailable: 99999999 kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(_system, "PROC", tmp_path / "proc")
    monkeypatch.setattr(_system, "CGROUP", tmp_path / "cgroup")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    fastcollate.configure()
    return tmp_path / "cgroup"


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
def test_workers_divide_the_threads_and_share_the_limit(method):
    fastcollate.configure(threads=6, memory_limit=1000)
    shares = loader([0] * 8, collate_fn=own_share, multiprocessing_context=method)
    assert list(shares) == [(3, 1000)] * 2


SLURM = {"SLURM_STEP_TASKS_PER_NODE": "2(x3),8", "SLURM_NODEID": "3", "SLURM_CPUS_ON_NODE": "56"}
LIGHTNING = {"LOCAL_RANK": "1", "WORLD_SIZE": "16", "MASTER_ADDR": "127.0.0.1"}


@pytest.mark.parametrize(
    ("environment", "bound_to", "ranks", "cpus"),
    [
        ({}, 112, 1, 112),
        ({"LOCAL_WORLD_SIZE": "8"}, 112, 8, 14),
        ({"LOCAL_WORLD_SIZE": "8"}, 14, 8, 14),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 56, 8, 14),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 1, 8, 1),
        (SLURM, 7, 8, 7),
        (SLURM, 56, 8, 7),
        (SLURM | {"SLURM_STEP_TASKS_PER_NODE": "1(x4)", "LOCAL_WORLD_SIZE": "4"}, 56, 4, 14),
        (LIGHTNING, 112, 16, 7),
        (LIGHTNING | {"MASTER_ADDR": "node0"}, 112, 8, 14),
    ],
)
def test_share_of_a_rank_under_each_launcher(
    environment, bound_to, ranks, cpus, monkeypatch, tmp_path
):
    monkeypatch.setattr(_system, "PROC", tmp_path)
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(os, "cpu_count", lambda: 112)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(bound_to), raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    fastcollate.configure()
    assert (_ranks.local_ranks(), _ranks.rank_cpus()) == (ranks, cpus)
    assert settings.share().memory_limit == _system.total_memory() // ranks // 4


def test_ranks_share_the_containers_cpuset(container, monkeypatch):
    (container / "cpuset.cpus.effective").write_text("0-2,7\n")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert _ranks.rank_cpus() == 2


def test_swap_counts_only_up_to_the_cgroups_limit(container):
    (_system.PROC / "meminfo").write_text("MemAvailable: 99999999 kB\nSwapFree: 99999999 kB\n")
    limits = {
        "pod/memory.swap.max": GIB,
        "pod/memory.swap.current": GIB // 2,
        "memory/memory.memsw.limit_in_bytes": 3 * GIB,
        "memory/memory.memsw.usage_in_bytes": 3 * GIB // 2,
    }
    for name, value in limits.items():
        if (container / name).parent.exists():
            (container / name).write_text(str(value))
    assert _system.available_memory(with_swap=True) == 2 * GIB


def test_default_limit_leaves_room_under_an_address_space_cap(container):
    (_system.PROC / "self/limits").write_text(f"Max address space  {3 * GIB}  unlimited  bytes\n")
    (_system.PROC / "self/status").write_text(f"VmSize: {2 * GIB >> 10} kB\n")
    fastcollate.configure()
    assert settings.share().memory_limit == GIB // 4


def test_memory_size_is_the_systems():
    assert 0 < _system.available_memory() <= _system.total_memory() <= psutil.virtual_memory().total
    assert sys.platform == "linux" or _system.total_memory() == psutil.virtual_memory().total
