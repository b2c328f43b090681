"""Killed consumers and tight limits, each in a process of its own."""

import os
import subprocess
from pathlib import Path

import psutil
import pytest

from support import eventually, linux_only, python_command, run_python

pytestmark = linux_only
reserves_address_space = pytest.mark.skipif(
    "asan" in os.environ.get("LD_PRELOAD", ""), reason="ASan"
)

EVERY_MODE = """
import warnings, torch, fastcollate
from support import MODES, Numbered, intact, loader
warnings.simplefilter("ignore")

def every_loader(dataset, size):
    yield loader(dataset, batch_size=size)
    yield fastcollate.DataLoader(dataset, None, num_workers=2)
    for mode in MODES.values():
        yield fastcollate.DataLoader(dataset, size, **mode)

def run_all(dataset, size):
    print(all(all(map(intact, list(each))) for each in every_loader(dataset, size)))
"""


@pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="ASan holds freed memory")
@pytest.mark.slow
def test_stress():
    assert "2000 batches" in run_python("import stress; stress.main(2000, seed=1)")


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("method", ["fork", "forkserver"])
@pytest.mark.slow
def test_killed_consumer_leaves_no_process_and_no_shared_memory(method):
    files = set(Path("/dev/shm").iterdir())
    code = f"""
        import time, warnings, fastcollate
        from support import Numbered, loader
        warnings.simplefilter("ignore")
        options = dict(multiprocessing_context={method!r}, num_workers=2)
        loaders = [
            loader(**options),
            loader(Numbered(999, 4000), prefetch_factor=8, **options),  # fills the pipe, by value
            fastcollate.DataLoader(Numbered(), 8, split_batches=True, **options),
            fastcollate.DataLoader(Numbered(), None, **options),
        ]
        iterators = [iter(each) for each in loaders]
        batches = [next(each) for each in iterators * 2]
        print("ready", flush=True)
        time.sleep(100)
    """
    with subprocess.Popen(python_command(code), stdout=subprocess.PIPE) as consumer:
        assert consumer.stdout.readline() == b"ready\n"
        family = psutil.Process(consumer.pid).children(recursive=True)
        consumer.kill()
    assert len(family) >= 8
    assert eventually(lambda: all(map(is_gone, family)), 40)
    assert {f for f in Path("/dev/shm").iterdir() if not f.name.startswith("sem.")} <= files


@pytest.mark.slow
def test_64_mb_of_dev_shm():
    mount = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64m shm /dev/shm && exec "$@"',
        "-",
    ]
    if subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    code = EVERY_MODE + "run_all(Numbered(40, 1 << 20), 20)"  # batches of 80 MB
    assert subprocess.check_output([*mount, *python_command(code)], text=True).strip() == "True"


@pytest.mark.slow
def test_256_descriptors_with_more_batches_kept():
    limit = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))"
    assert run_python(limit + EVERY_MODE + "run_all(Numbered(800, 16_384), 2)") == "True"


@pytest.mark.slow
def test_one_cpu():
    one = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert run_python(one + EVERY_MODE + "run_all(Numbered(64, 1 << 17), 16)") == "True"


@reserves_address_space
@pytest.mark.slow
def test_address_space_cap():
    code = """
import psutil, resource
torch.set_num_threads(1)
huge = [(torch.ones(()).expand(1 << 26), 0)] * 16  # a batch of 4 GiB
run_all(Numbered(), 8)
cap = psutil.Process().memory_info().vms + (1 << 30)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for mode in MODES.values():
    try:
        next(iter(fastcollate.DataLoader(huge, 16, **mode)))
    except MemoryError as error:
        print("memory" in str(error))
run_all(Numbered(), 8)
"""
    assert run_python(EVERY_MODE + code).split() == ["True"] * 7


@reserves_address_space
@pytest.mark.slow
def test_no_thread_can_start():
    """A stack larger than the address space that is left makes each start fail."""
    code = """
import psutil, resource, threading
torch.set_num_threads(1)
cap = psutil.Process().memory_info().vms + (1 << 29)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
data = Numbered(64, 1 << 17)
print(all(map(intact, fastcollate.DataLoader(fastcollate.BatchDataset(data, threads=4), 16))))
for mode in list(MODES.values())[1:]:
    try:
        list(fastcollate.DataLoader(data, 16, **mode))
    except RuntimeError as error:
        print("can't start new thread" in str(error))
"""
    command = [
        "sh",
        "-c",
        'ulimit -s 1048576 && exec "$@"',
        "-",
        *python_command(EVERY_MODE + code),
    ]
    assert subprocess.check_output(command, text=True).split() == ["True"] * 5
