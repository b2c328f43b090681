"""Each of these corrupts a batch or leaks if one guard of the slab protocol is taken out."""

import multiprocessing
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.utils.data import IterableDataset

from fastcollate import CollateError, stack
from fastcollate._ipc import transport
from support import UNFORKED, Counts, Forked, Numbered, intact, linux_only, loader, slab_mappings


def one_worker():
    return iter(loader(Numbered(400), num_workers=1))


def drain(batches):
    assert all(map(intact, batches))


class RowByRow(IterableDataset):
    def __iter__(self):
        for first in range(0, 400, 4):
            yield from zip(*stack([Numbered()[first + i] for i in range(4)]), strict=True)


@pytest.mark.parametrize("kept", [0, 3])
def test_slab_sent_in_several_messages_is_held_by_each(kept):
    counted = Counts()
    single_rows = loader(RowByRow(), batch_size=None, collate_fn=None, num_workers=1)
    held = [sample for sample in single_rows if sample[1] % 40 == kept]
    assert len(held) == 10
    drain(held)
    assert counted.reused > 50


@linux_only
def test_forked_child_dropping_a_batch_does_not_release_it():
    batches = one_worker()
    held = [next(batches)]
    assert Forked(lambda: held.clear() is None).finish()
    drain(batches)
    assert intact(held[0])


@linux_only
def test_parent_dropping_a_batch_leaves_it_to_a_forked_child():
    batches = one_worker()
    held = [next(batches)]
    child = Forked(lambda: intact(held[0]))
    held.clear()
    drain(batches)
    assert child.finish()


@linux_only
def test_forked_child_does_not_keep_idle_slabs():
    batches = loader(persistent_workers=True)
    drain(batches)
    assert slab_mappings() > 0
    assert Forked(lambda: slab_mappings() == 0).finish()


class ForkingCollate:
    """In the worker, a child outlives the first batch and checks it during a later one."""

    calls = 0

    def __call__(self, samples):
        batch, verdict = stack(samples), None
        self.calls += 1
        if self.calls == 1:
            held = [batch]
            self.child = Forked(lambda: intact(held[0]))
            held.clear()
        elif self.calls == 20:
            verdict = self.child.finish()
        return batch, verdict


@linux_only
def test_worker_that_forks_leaves_its_batch_to_the_child():
    results = loader(num_workers=1, collate_fn=ForkingCollate())
    assert [verdict for batch, verdict in results if intact(batch)][19] is True


def check_later(inbox, outbox):
    batch = inbox.get()
    outbox.put("received")
    inbox.get()
    outbox.put(intact(batch))


def test_batch_sent_on_to_a_third_process_is_a_copy():
    context = multiprocessing.get_context()
    inbox, outbox = context.SimpleQueue(), context.SimpleQueue()
    third = context.Process(target=check_later, args=(inbox, outbox), daemon=True)
    third.start()
    batches = one_worker()
    data, labels = next(batches)
    view = data.numpy()
    inbox.put((data, labels))
    assert outbox.get() == "received"
    drain(next(batches) for _ in range(30))
    assert intact((view, labels))
    del data, view
    drain(batches)
    inbox.put(None)
    assert outbox.get()
    third.join()


def exit_with_verdict(batch):
    raise SystemExit(0 if intact(batch) else 1)


def test_batch_as_the_argument_of_a_new_process():
    context = multiprocessing.get_context(UNFORKED)
    process = context.Process(target=exit_with_verdict, args=(next(one_worker()),))
    process.start()
    process.join()
    assert process.exitcode == 0


def test_restarted_workers_leave_no_mappings():
    batches = loader()
    for _ in range(5):
        for last in batches:
            assert intact(last)
        assert slab_mappings() == 1
    del last
    assert slab_mappings() == 0


class Remembering:
    """Keeps its first batch in the worker, and sends it again with every later one."""

    def __call__(self, samples):
        batch = stack(samples)
        return batch, self.__dict__.setdefault("first", batch)


def test_batch_that_the_worker_keeps_is_not_reused():
    for batch, first in loader(num_workers=1, collate_fn=Remembering()):
        assert intact(batch)
        assert intact(first)
        assert first[1][0] == 0


def as_message(samples):
    return bytes(ForkingPickler.dumps(stack(samples)))


def test_message_holds_its_slab_and_is_good_only_once():
    messages = iter(loader(num_workers=1, collate_fn=as_message, persistent_workers=True))
    first = next(messages)
    drain(pickle.loads(next(messages)) for _ in range(10))
    assert intact(pickle.loads(first))
    for later in messages:
        with pytest.raises(CollateError, match="only once"):
            pickle.loads(first)
        assert intact(pickle.loads(later))


def test_message_of_a_dead_worker_is_an_error():
    messages = list(loader(num_workers=1, collate_fn=as_message))
    with pytest.raises(CollateError, match="worker"):
        pickle.loads(messages[0])


def test_hoarded_batches_do_not_use_up_the_mappings(monkeypatch):
    monkeypatch.setattr(transport, "MOST_MAPPINGS", 8)
    held = list(loader(Numbered(400)))
    drain(held)
    assert slab_mappings() <= 16


def test_other_tensors_are_still_shared_torchs_way():
    drain(loader())
    tensor = torch.zeros(3)
    pickle.loads(ForkingPickler.dumps(tensor)).add_(1)
    assert tensor.tolist() == [1, 1, 1]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "move", [torch.Tensor.share_memory_, lambda t: pickle.loads(ForkingPickler.dumps(t))]
)
def test_numpy_view_outlives_a_move_to_shared_memory(workers, move):
    batches = iter(loader(Numbered(400), num_workers=workers))
    data, labels = next(batches)
    views = data.numpy(), labels.numpy() if workers else labels.tolist()
    move(data)
    move(labels)
    drain(batches)
    assert intact(views)


def test_rows_of_a_batch_that_is_sent_on_share_one_copy():
    data, _ = next(one_worker())
    first, second = (pickle.loads(ForkingPickler.dumps(row)) for row in data[:2])
    assert first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
