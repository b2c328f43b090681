import pytest
import torch

from fastcollate import Collate, DataLoader, stack
from fastcollate._memory import cuda
from support import Numbered, intact, loader, modes, rows, run_python

pytestmark = pytest.mark.cuda


def test_pins_only_once_cuda_is_in_use():
    printed = run_python("""
        import torch, fastcollate
        early = fastcollate.stack([torch.ones(1 << 16)])
        print(torch.cuda.is_initialized())
        torch.ones(1, device="cuda")
        print(early.is_pinned(), fastcollate.stack([torch.ones(1 << 16)]).is_pinned())
    """)
    assert printed.split() == ["False", "False", "True"]


def test_torchs_pin_step_has_nothing_to_do():
    batch = Collate(pin_memory=True)(rows())
    assert batch.pin_memory().data_ptr() == batch.data_ptr()


def test_gpu_samples_are_stacked_by_torch():
    samples = [sample.cuda() for sample in rows()]
    assert torch.equal(stack(samples), torch.stack(samples))


@pytest.mark.parametrize("pin_thread", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("pin_memory", [None, True])
def test_batch_dropped_right_after_a_copy_on_a_busy_stream(pin_memory, workers, pin_thread):
    stream, copies = torch.cuda.Stream(), []
    batches = loader(
        Numbered(96, width=1 << 18),
        num_workers=workers,
        collate_fn=Collate(pin_memory=pin_memory),
        pin_memory=pin_thread,
    )
    with torch.cuda.stream(stream):
        for batch in batches:
            assert batch[0].is_pinned() == bool(pin_memory or pin_thread or not workers)
            torch.cuda._sleep(50_000_000)  # the copy starts long after the batch is dropped
            copies.append([field.to("cuda", non_blocking=True) for field in batch])
            del batch
    stream.synchronize()
    assert all(intact([field.cpu() for field in copy]) for copy in copies)


@modes()
def test_loader_delivers_to_a_busy_device(mode):
    source = DataLoader(Numbered(96, width=1 << 18), 4, device="cuda", **mode)
    right = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for data, labels in source:
            torch.cuda._sleep(50_000_000)  # the batch is dropped long before it is read
            right.append((data == torch.arange(1 << 18, device="cuda") + labels[:, None]).all())
    torch.cuda.synchronize()
    assert len(right) == 24
    assert all(right)


def test_failed_registration_leaves_no_error_behind():
    stream, memory = cuda.backend.copy_stream(torch.device("cuda")), torch.ones(1 << 20)
    assert stream.register(memory)
    assert not stream.register(memory)
    stream.unregister(memory)
    assert torch.ones(3, device="cuda").sum().item() == 3
