"""Bad input raises promptly, from a worker too, says where, and costs nothing."""

import collections
import re
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from torch.utils.data import default_collate

import fastcollate
from fastcollate import Collate, CollateError, stack
from strategies import Pair
from support import (
    Counts,
    Plain,
    assert_same,
    everywhere,
    in_worker,
    linux_only,
    row,
    rows,
    run_python,
)

ONE = torch.ones(3)
BAD = {
    "shapes": (
        [{"audio": ONE}, {"audio": ONE}, {"audio": torch.ones(2)}],
        "sample 2, field ['audio']: expected shape (3,) as in sample 0, got (2,).\n"
        "To pad this field, use Collate({'audio': Pad()}).",
    ),
    "ndarray ranks": ([np.ones((1, 2)), np.ones(2)], "sample 1: expected shape (1, 2)"),
    "nested path": ([[Pair(1, ONE)], [Pair(1, ONE[:1])]], "sample 1, field [0].right: expected"),
    "lengths": ([{"ids": [1, 2]}, {"ids": [1]}], "sample 1, field ['ids']: expected length 2"),
    "key": ([{"a": 1, "b": 2}, {"a": 1}], "sample 1: expected the key 'b' as in sample 0"),
    "None first": ([None, ONE], "sample 0: ", "drop_none=True"),
    "None after a tensor": ([ONE, None], "sample 1: ", "drop_none=True"),
    "None after an ndarray": ([np.ones(1), None], "sample 1: ", "drop_none=True"),
    "None after a tuple": ([(1,), None], "sample 1: ", "drop_none=True"),
    "None after a dict": ([{"a": 1}, None], "sample 1: ", "drop_none=True"),
    "None after numbers": ([1, 2, None, 3], "sample 2: ", "drop_none=True"),
    "None in a field": ([(1, None), (1, 2)], "sample 0, field [1]: ", "Collate({1: Keep()})"),
    "string after a number": ([1, "a"], "sample 1: expected int as in sample 0, got str"),
    "image": ([(PIL.Image.new("RGB", (2, 2)),)], "field [0]", "Stack(permute=(2, 0, 1))"),
    "set": ([{"tags": {1}}], "sample 0, field ['tags']: ", "got set"),
    "complex": ([1j], "got complex"),
    "huge integer": ([1, 2**63], "sample 1: ", "does not fit int64"),
    "records": ([np.zeros(1, "i4,i4")], "sample 0: ", "no dtype"),
    "path then set": ([Path("a"), {1}], "sample 1: ", "got set"),
    "grey among colour": ([torch.ones(3, 8, 8), torch.ones(1, 9, 8)], "sample 1: ", "RGB"),
    "grey without an axis": ([np.ones((8, 8, 3)), np.ones((8, 8))], "sample 1: ", "RGB"),
    "objects": ([np.array([{}], object)], "sample 0: ", "array of object"),
    "no common dtype": ([ONE.to(torch.uint16), ONE.to(torch.int8)], "sample 1: ", "torch.int8"),
    "sparse": ([ONE.to_sparse()], "sample 0: ", "sparse"),
}


@everywhere
@pytest.mark.parametrize("case", BAD)
def test_error_has_torchs_type_and_names_the_place(run, reader, case):
    samples, *phrases = BAD[case]
    with pytest.raises(Exception) as in_torch:  # noqa: PT011
        default_collate(samples)
    with pytest.raises(in_torch.type) as ours:
        run(samples)
    assert isinstance(ours.value, CollateError)
    for phrase in phrases:
        assert phrase in str(ours.value)


def test_dataclass_field_is_named():
    with pytest.raises(CollateError, match=r"sample 1, field \.x: expected shape"):
        stack([Plain(ONE, "a"), Plain(ONE[:1], "b")])


def test_samples_keep_their_numbers_when_some_are_dropped():
    with pytest.raises(CollateError, match=r"sample 3: expected shape \(3,\) as in sample 1"):
        Collate(drop_none=True)([None, ONE, None, ONE[:1]])


@pytest.mark.parametrize("collate", [stack, Collate(), Collate(drop_none=True)])
def test_empty_batch(collate):
    with pytest.raises(IndexError, match="empty batch"):
        collate([])


@pytest.mark.parametrize("samples", [None, 3, {"a": 1}, "ab"])
def test_not_a_batch(samples):
    with pytest.raises(TypeError, match="expected a sequence of samples"):
        stack(samples)


@everywhere
@pytest.mark.parametrize("kind", [dict, collections.UserDict])
def test_sample_that_contains_itself(run, kind):
    sample = kind(x=row(0))
    sample["a"] = sample["b"] = [sample]
    with pytest.raises(
        RecursionError, match=re.escape("field ['a'][0]: the sample contains itself")
    ):
        run([sample] * 4)


def nested(kind, depth):
    sample = 1
    for _ in range(depth):
        sample = kind([sample])
    return sample


@everywhere
@pytest.mark.parametrize(
    "sample",
    [
        lambda: nested(list, 100_000),
        lambda: nested(collections.deque, 900),
        lambda: collections.UserString("a"),
    ],
)
def test_absurd_nesting(run, sample):
    with pytest.raises(CollateError, match="nested"):
        run([sample()])


@everywhere
def test_deepest_allowed_nesting_arrives(run):
    sample = 1
    for _ in range(100):
        sample = collections.UserDict(a=sample)
    assert_same(run([sample]), default_collate([sample]))


@pytest.mark.parametrize("offset", [0, 5])
def test_freed_storage_is_not_read(reader, offset):
    sample = torch.ones(100_000)[offset:]
    sample.untyped_storage().resize_(0)
    with pytest.raises(CollateError, match="sample 1: the tensor's storage has been freed"):
        stack([torch.ones(sample.shape), sample])


def test_autograd_in_a_worker_raises_instead_of_hanging():
    with pytest.raises(CollateError, match="sample 0: the tensor requires grad"):
        in_worker([torch.ones(1, requires_grad=True)])


@everywhere
@pytest.mark.parametrize("length", [2**42, 2**60])
def test_memory_running_out(run, length):
    with pytest.raises(MemoryError, match=re.escape("field ['x']: not enough memory")) as error:
        run([{"x": torch.ones(1).expand(length)}] * 16)
    assert isinstance(error.value, CollateError)
    assert_same(stack(rows()), torch.stack(rows()))


@linux_only
@pytest.mark.slow
def test_address_space_cap_frees_idle_buffers_then_raises():
    printed = run_python("""
        import resource, psutil, torch, fastcollate
        def batch(megabytes): return fastcollate.stack([torch.ones(1).expand(megabytes << 18)])
        batch(400)
        cap = psutil.Process().memory_info().vms + (50 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        print(batch(150)[0, -1].item())
        try:
            batch(600)
        except MemoryError as error:
            print(isinstance(error, fastcollate.CollateError))
        print(batch(1)[0, -1].item())
    """)
    assert printed.split() == ["1.0", "True", "1.0"]


def test_failure_in_a_later_field_gives_the_earlier_buffers_back():
    counted = Counts()
    for _ in range(3):
        with pytest.raises(CollateError):
            stack([(sample, object()) for sample in rows()])
    assert (counted.allocated, counted.bytes_in_use) == (1, 0)


@pytest.mark.parametrize(
    ("call", "arguments", "kind"),
    [
        (Collate, {"threads": 0}, ValueError),
        (Collate, {"threads": 10**12}, ValueError),
        (Collate, {"threads": 1.5}, TypeError),
        (Collate, {"pin_memory": "yes"}, TypeError),
        (fastcollate.configure, {"threads": True}, TypeError),
        (fastcollate.configure, {"memory_limit": -1}, ValueError),
        (fastcollate.configure, {"memory_limit": "1GB"}, TypeError),
    ],
)
def test_bad_arguments(call, arguments, kind):
    with pytest.raises(kind, match=next(iter(arguments))):
        call(**arguments)
