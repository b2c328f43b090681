"""What is not plain CPU data goes to torch, and `stats()` says why."""

import logging

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from fastcollate import ArrayDataset, BatchDataset, stack
from fastcollate._collate.walk import Walk
from fastcollate._compat import tensors
from support import Counts, assert_same, everywhere, fetch, loader, rows


class Tagged(torch.Tensor):
    pass


@pytest.mark.skipif(not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="older torch")
def test_plain_tensors_are_read_without_python(monkeypatch):
    monkeypatch.setattr(tensors, "why_not_plain", None)
    assert_same(stack(rows()), torch.stack(rows()))


@everywhere
@pytest.mark.parametrize("position", [0, 3])
def test_subclass_is_kept(run, position):
    samples = rows()
    samples[position] = samples[position].as_subclass(Tagged)
    counted = Counts()
    batch, _ = run([(sample, 0) for sample in samples])
    assert_same(batch, torch.stack(samples))
    assert counted.fallbacks("tensor subclass") == 1


def test_gradients_flow(reader):
    leaf = torch.ones(2, requires_grad=True)
    stack([torch.zeros(2), leaf, leaf]).sum().backward()
    assert leaf.grad.tolist() == [2, 2]
    with torch.no_grad():
        assert not stack([leaf]).requires_grad


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_forward_gradients_flow():
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(2), torch.full((2,), 3.0))
        assert forward_ad.unpack_dual(stack([dual])).tangent.tolist() == [[3, 3]]


def test_under_vmap(reader):
    grid = torch.arange(6.0).view(2, 3)
    assert_same(torch.vmap(lambda x: stack([x, -x]))(grid), torch.stack([grid, -grid], 1))


def test_meta_tensors(reader):
    batch = stack([torch.empty(3, device="meta")] * 2)
    assert (batch.is_meta, batch.shape) == (True, (2, 3))


def test_zero_tensors(reader):
    assert stack([torch.ones(2), torch._efficientzerotensor(2)]).tolist() == [[1, 1], [0, 0]]


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_quantized_tensors():
    sample = torch.quantize_per_tensor(torch.tensor([1.0, 2.0]), 0.5, 0, torch.quint8)
    assert stack([sample, sample]).dequantize().tolist() == [[1, 2], [1, 2]]


def test_sub_byte_dtype_is_not_taken_for_uint8():
    assert stack([torch.ones(2, dtype=torch.uint8).view(torch.uint4)]).dtype == torch.uint4


class Functions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **kwargs or {})


class Operators(TorchDispatchMode):
    __torch_dispatch__ = Functions.__torch_function__


@pytest.mark.parametrize(
    ("kind", "expected"), [(Functions, torch.stack), (Operators, torch.ops.aten.stack.default)]
)
def test_an_active_mode_sees_the_stack(kind, expected):
    samples, mode = [{"x": sample} for sample in rows()], kind()
    mode.seen = []
    with mode:
        batch = stack(samples)
    assert expected in mode.seen
    assert_same(batch, default_collate(samples))


def test_default_device_applies_to_numbers():
    with torch.device("meta"):
        assert stack([1, 2]).is_meta


class Box(dict):
    pass


@pytest.mark.parametrize("kind", [Box, dict, int, str, torch.Tensor, np.ndarray, type(None)])
def test_registered_types_are_read_at_call_time(monkeypatch, kind):
    def describe(batch, *, collate_fn_map):
        assert collate_fn_map is default_collate_fn_map
        return f"{type(batch).__name__} of {len(batch)} {type(batch[0]).__name__}"

    fields = [Box(a=1), {"a": 1}, 1, "a", torch.ones(1), np.ones(1), 2.5]
    samples = [fields + [None] * (kind is type(None))] * 2
    monkeypatch.setitem(default_collate_fn_map, kind, describe)
    assert_same(stack(samples), default_collate(samples))
    assert_same(stack(["a"]), default_collate(["a"]))
    assert_same(
        fetch(BatchDataset([[*fields, sample] for sample in rows()]), range(4)),
        default_collate([[*fields, sample] for sample in rows()]),
    )
    arrays = ArrayDataset(x=torch.ones(4, 2), y=np.ones((4, 2)))
    assert_same(fetch(arrays, range(4)), fetch(arrays, range(4), default_collate))


@pytest.mark.skipif(not tensors.direct, reason="older torch")
def test_registered_type_leaves_the_others_to_the_native_walk(monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, Box, lambda batch, collate_fn_map: len(batch))
    visited, visit = [], Walk.visit
    monkeypatch.setattr(Walk, "visit", lambda *a: visited.append(type(a[1][0])) or visit(*a))
    samples = [{"x": (sample, 1, "a"), "box": Box()} for sample in rows()]
    assert_same(stack(samples), default_collate(samples))
    assert visited == [Box]


@pytest.mark.parametrize("workers", [0, 2])
def test_fallback_is_counted_each_time_and_logged_once(caplog, workers):
    caplog.set_level(logging.INFO, "fastcollate")
    source, counted = (
        loader([torch.ones(2).as_subclass(Tagged)] * 16, num_workers=workers),
        Counts(),
    )
    assert len([*source, *source]) == counted.fallbacks("tensor subclass") == 8
    (message,) = caplog.messages
    assert "test_stack_fallbacks.Tagged" in message


@pytest.mark.parametrize("workers", [0, 2])
def test_fallback_of_a_large_field_warns_once(workers):
    samples = [torch.ones(1 << 16).as_subclass(Tagged)] * 16
    with pytest.warns(UserWarning, match="slower path: tensor subclass") as caught:
        list(loader(samples, num_workers=workers))
    assert sum("slower path" in str(each.message) for each in caught) == 1
