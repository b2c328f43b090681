import collections
import copy
import gc
import itertools
import operator
import pickle
import threading
import traceback
import weakref

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Subset, default_collate

import fastcollate
from fastcollate import BatchDataset, Collate, CollateError, stack
from fastcollate._batch.buffer import BatchBuffer
from strategies import Pair
from support import (
    Counts,
    Frozen,
    Numbered,
    NumberedStream,
    assert_same,
    eventually,
    fetch,
    intact,
    loader,
    outcome,
    row,
    rows,
)

SHAPES = {
    "tensor": row,
    "ndarray": lambda i: row(i).numpy()[::-1].copy(),
    "tuple": lambda i: (row(i), i, f"name {i}"),
    "dict": lambda i: {"x": row(i).view(64, -1).T, "more": [row(-i).numpy(), {"y": i / 2}]},
    "named tuple": lambda i: Pair(row(i), torch.tensor([i])),
    "UserDict": lambda i: collections.UserDict(x=row(i)),
    "deque": lambda i: collections.deque([row(i)]),
    "nothing large": lambda i: (i, torch.ones(2)),
}


def make(shape, count=12):
    return [SHAPES[shape](i) for i in range(count)]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("collate", [stack, default_collate])
@pytest.mark.parametrize("shape", SHAPES)
def test_gives_what_the_plain_dataset_gives(shape, collate, threads):
    wrapped = BatchDataset(make(shape), threads=threads)
    actual = list(loader(wrapped, batch_size=5, num_workers=0, collate_fn=collate))
    assert_same(actual, list(loader(make(shape), batch_size=5, num_workers=0, collate_fn=None)))


@pytest.mark.parametrize("shape", SHAPES)
def test_samples_keep_their_types(shape):
    plain = make(shape)
    assert all(map(operator.is_, fetch(BatchDataset(plain), range(12), list), plain))


def test_dataclass_samples():
    samples = [Frozen(row(i), str(i)) for i in range(4)]
    assert_same(BatchDataset(samples)[:], stack(samples))
    assert_same(list(BatchDataset(samples).__getitems__(range(4))), samples)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("collate", [stack, Collate(drop_none=True)])
def test_batch_is_copied_once(workers, collate):
    counted = Counts()
    assert all(
        map(intact, loader(BatchDataset(Numbered()), num_workers=workers, collate_fn=collate))
    )
    assert counted.reused + counted.allocated == 24


def test_samples_are_let_go_as_they_are_loaded():
    class Watched(Numbered):
        def __getitem__(self, index):
            assert sum(sample() is not None for sample in made) <= 1
            sample = super().__getitem__(index)
            made.append(weakref.ref(sample[0]))
            return sample

    made = []
    assert intact(BatchDataset(Watched())[:16])


def edit_in_place(samples):
    for sample in samples:
        sample["x"].mul_(2)
        sample["y"] = -sample["y"]
    return samples


def sort_in_place(samples):
    samples.sort(key=lambda sample: -sample["y"])
    return samples


def set_first(samples):
    samples[0] = {"x": row(77), "y": 77}
    return samples


def grow(samples):
    samples += [{"x": row(77), "y": 77}]
    return samples


EDITS = [
    edit_in_place,
    sort_in_place,
    set_first,
    grow,
    lambda samples: (samples.pop(), samples.reverse(), samples)[-1],
    lambda samples: [sample for sample in samples if sample["y"] % 2],
    lambda samples: samples[1:],
    lambda samples: [] + samples + samples,  # noqa: RUF005
    lambda samples: samples * 2,
    lambda samples: [*reversed(samples)],
    lambda samples: samples.copy(),
    copy.copy,
    copy.deepcopy,
    lambda samples: pickle.loads(pickle.dumps(samples)),
]


@pytest.mark.parametrize("collate", [stack, default_collate])
@pytest.mark.parametrize("edit", EDITS)
def test_collate_function_may_change_the_list(edit, collate):
    def plain():
        return [{"x": row(i), "y": i} for i in range(6)]

    batch = fetch(BatchDataset(plain()), range(6), lambda samples: collate(edit(samples)))
    assert_same(batch, default_collate(edit(plain())))


@pytest.mark.parametrize("collate", [torch.stack, torch.cat, pad_sequence, np.stack, np.array])
@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_native_functions_can_read_the_list(collate):
    assert_same(fetch(BatchDataset(rows()), range(4), collate), collate(rows()))


def test_collating_twice_gives_two_batches():
    samples = BatchDataset(Numbered()).__getitems__(range(4))
    first, second = stack(samples), stack(samples)
    second[0].zero_()
    assert intact(first)


def test_out():
    out = torch.empty_like(torch.stack(rows()))
    assert_same(stack(BatchDataset(rows()).__getitems__(range(4)), out=out), torch.stack(rows()))


ODD = [
    None,
    "text",
    (row(1, 5), 0),
    (row(1).double(), 0),
    (row(1).numpy(), 0),
    [row(1), 0],
    (row(1),),
]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("position", [0, 1, 2, 5])
@pytest.mark.parametrize("odd", ODD)
def test_a_sample_that_differs_gives_the_plain_result_or_error(odd, position, threads):
    plain = [Numbered()[i] for i in range(6)]
    plain[position] = odd
    assert_same(
        outcome(fetch, BatchDataset(plain, threads=threads), range(6)), outcome(stack, plain)
    )


def test_samples_that_differ_give_stacks_result_or_error():
    plain = [*rows(), row(0).double(), None, row(0, 5)]
    assert_same(BatchDataset(plain)[:5], default_collate(plain[:5]))
    dropped = fetch(BatchDataset(plain), [0, 1, 5, 2], Collate(drop_none=True))
    assert_same(dropped, default_collate(plain[:3]))
    with pytest.raises(CollateError, match="sample 3: expected shape"):
        BatchDataset(plain)[[0, 1, 2, 6]]


def test_tensors_that_a_row_cannot_stand_for_are_kept():
    leaf = torch.ones(1 << 14, requires_grad=True)
    BatchDataset([leaf] * 4)[:].sum().backward()
    assert (leaf.grad == 4).all()


def test_integer_index_gives_the_plain_sample():
    plain = make("tuple")
    for index in (3, -1, np.int64(2), torch.tensor(4)):
        assert BatchDataset(plain)[index] is plain[index]
    assert list(BatchDataset([1, 2])) == [1, 2]


def test_keys_need_not_be_integers():
    wrapped = BatchDataset({"a": row(0), "b": row(1)})
    assert_same(wrapped[["b", "a"]], torch.stack([row(1), row(0)]))


class Batched(Numbered):
    classes = ("cat", "dog")
    epoch = 0

    def __getitems__(self, indices):
        return [(self[i][0], len(indices)) for i in indices]

    def set_epoch(self, epoch):
        self.epoch = epoch

    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


@pytest.mark.parametrize("dataset", [Batched(), Subset(Batched(), range(10))])
def test_uses_the_datasets_own_getitems(dataset):
    assert BatchDataset(dataset, threads=2)[[0, 1, 2]][1].tolist() == [3, 3, 3]


def test_forwards_attributes_and_state():
    wrapped = pickle.loads(pickle.dumps(BatchDataset(Batched(), threads=2)))
    wrapped.set_epoch(3)
    assert (wrapped.classes, wrapped.state_dict()) == (("cat", "dog"), {"epoch": 3})
    wrapped.load_state_dict({"epoch": 5})
    wrapped.length = 7
    assert (wrapped.dataset.epoch, len(wrapped), wrapped.threads) == (5, 7, 2)
    assert not hasattr(BatchDataset([1]), "state_dict")


def test_threads_load_one_batch_side_by_side_and_end_with_the_dataset():
    class Meeting(Numbered):
        def __getitem__(self, index):
            barrier.wait()
            return super().__getitem__(index)

    barrier, before = threading.Barrier(4, timeout=30), set(threading.enumerate())
    wrapped = BatchDataset(Subset(Meeting(), range(50)), threads=4)
    assert intact(wrapped[:16])
    del wrapped
    assert eventually(lambda: set(threading.enumerate()) <= before)


def test_threads_work_in_workers_forked_after_their_first_use():
    wrapped = BatchDataset(Numbered(), threads=3)
    assert intact(wrapped[:16])
    assert [intact(batch) for batch in loader(wrapped)] == [True] * 24


def test_goes_on_when_no_thread_can_be_started(monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    counted = Counts()
    assert intact(BatchDataset(Numbered(), threads=4)[:16])
    assert counted.bytes_in_use == 0


class Faulty(Numbered):
    def __getitem__(self, index):
        if index in (6, 7):
            raise ZeroDivisionError("bad sample")
        return super().__getitem__(index)


@pytest.mark.parametrize("threads", [1, 4])
def test_error_keeps_its_type_gains_the_index_and_frees_the_buffer(threads):
    wrapped, counted = BatchDataset(Faulty(), threads=threads), Counts()
    gc.disable()
    try:
        with pytest.raises(ZeroDivisionError, match="index 6 of Faulty") as caught:
            wrapped[:12]
        assert 'raise ZeroDivisionError("bad' in "".join(traceback.format_tb(caught.tb))
        assert counted.bytes_in_use == 0
    finally:
        gc.enable()
    assert intact(wrapped[8:16])


def test_error_from_a_worker():
    batches = iter(loader(BatchDataset(Faulty(16))))
    assert intact(next(batches))
    with pytest.raises(ZeroDivisionError, match="index 6 of Faulty"):
        next(batches)
    assert [intact(batch) for batch in batches] == [True, True]


@pytest.mark.parametrize("dataset", [NumberedStream(), 3])
def test_needs_a_map_style_dataset(dataset):
    with pytest.raises(TypeError, match="map-style"):
        BatchDataset(dataset)


@pytest.mark.cuda
@pytest.mark.parametrize("workers", [0, 2])
def test_pinned_when_the_collate_function_says_so(workers):
    collate = Collate(pin_memory=True)
    for batch in loader(BatchDataset(Numbered(16)), num_workers=workers, collate_fn=collate):
        assert intact(batch)
        assert all(map(torch.Tensor.is_pinned, batch))
    assert workers or fastcollate.stats()["buffers"] == 0


def first_array(sample):
    return sample if isinstance(sample, torch.Tensor) else sample[0]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("shape", ["tensor", "tuple"])
def test_batch_and_samples_stay_apart_once_collated(shape, mode):
    def edit_batch(samples):
        return first_array(stack(samples)).neg_(), stack(samples)

    def edit_sample(samples):
        batch = stack(samples)
        first_array(samples[0]).zero_()
        return batch, stack(samples)

    for collate in (edit_batch, edit_sample):
        wrapped = BatchDataset(make(shape))
        with mode():
            for indices in ([0, 1, 2, 3], [4, 5, 6, 7]):
                plain = [SHAPES[shape](index) for index in indices]
                assert_same(fetch(wrapped, indices, collate), collate(plain))


def test_reading_samples_after_editing_the_batch_loads_nothing_again():
    loads = itertools.count()

    class Drawn(Numbered):
        def __getitem__(self, index):
            draw = next(loads)
            return row(draw), draw

    def collate(samples):
        return stack(samples)[0].add_(0), torch.tensor([label for _, label in samples])

    assert all(map(intact, loader(BatchDataset(Drawn(40)), num_workers=0, collate_fn=collate)))
    assert next(loads) == 40


def test_shallow_copy_has_attributes_of_its_own():
    wrapped = BatchDataset(Numbered(10))
    duplicate = copy.copy(wrapped)
    duplicate.length = 5
    assert (len(wrapped), len(duplicate)) == (10, 5)


def test_threads_load_in_the_callers_modes():
    barrier = threading.Barrier(2, timeout=30)

    class Modes(Numbered):
        def __getitem__(self, index):
            barrier.wait()
            return torch.ones(2, 2) @ torch.ones(2, 2), torch.is_inference_mode_enabled()

    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        samples = BatchDataset(Modes(), threads=2).__getitems__([0, 1])
    assert [(x.dtype, inference) for x, inference in samples] == [(torch.bfloat16, True)] * 2


def test_mapping_that_transforms_its_items():
    class Doubling(collections.UserDict):
        def __getitem__(self, key):
            return self.data[key] * 2

    samples = [Doubling(x=sample) for sample in rows()]
    assert_same(BatchDataset(samples)[:], default_collate(samples))


def test_state_follows_a_new_dataset():
    wrapped, other = BatchDataset(Batched()), Batched()
    other.set_epoch(7)
    wrapped.dataset = other
    assert wrapped.state_dict() == {"epoch": 7}
    wrapped.load_state_dict({"epoch": 8})
    assert other.epoch == 8
    wrapped.dataset = [1]
    assert not hasattr(wrapped, "state_dict")


def test_dataset_can_be_let_go():
    wrapped = BatchDataset(Batched())
    wrapped.dataset = None
    assert wrapped.dataset is None


@pytest.mark.parametrize("view", [lambda a: a, lambda a: a[:], torch.from_numpy])
def test_dataset_that_refills_one_array_gives_torchs_batch(view):
    class Refills(Numbered):
        buffer = np.zeros(20_000, "f4")

        def __getitem__(self, index):
            self.buffer[:] = index
            return view(self.buffer)

    assert_same(
        list(loader(BatchDataset(Refills(24)), num_workers=0)),
        list(loader(Refills(24), num_workers=0, collate_fn=None)),
    )


def test_only_samples_that_are_made_anew_keep_being_copied_early(monkeypatch):
    early, finish = [], BatchBuffer.finish
    monkeypatch.setattr(BatchBuffer, "finish", lambda *a: early.append(1) or finish(*a))

    class Recycling(Numbered):  # as an allocator does, once each sample has been dropped
        ring = torch.empty(3, 8192, dtype=torch.int32)

        def __getitem__(self, index):
            return self.ring[index % 3].copy_(row(index)), index

    for dataset, expected in ((Recycling(160), 10), ([Numbered()[i] for i in range(160)], 1)):
        early.clear()
        assert all(map(intact, loader(BatchDataset(dataset), batch_size=16, num_workers=0)))
        assert len(early) == expected


def test_rule_that_writes_to_its_values_is_seen_in_a_field_that_shares_their_memory():
    class Twice(Numbered):
        def __getitem__(self, index):
            return (data := row(index))[:5], data

    collate = Collate({0: lambda heads: [head.zero_() for head in heads]})
    assert_same(fetch(BatchDataset(Twice()), range(8), collate), fetch(Twice(), range(8), collate))


def test_wrapper_without_a_frame_gets_samples():
    class Compiled:  # as a Cython class would, it calls on with no Python frame
        __getitems__ = BatchDataset(Numbered()).__getitems__

    counted = Counts()
    assert intact(fetch(Compiled(), range(8)))
    assert counted.fallbacks("batch not built in place") == 1
