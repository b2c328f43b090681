"""Tells the extension which tensors are plain CPU data, and how to read them.

DLPack shows a tensor's bytes, but not whether they are its values: it ignores the conjugate and
negative bits. Asking torch costs more than copying a small tensor, and releases the GIL each time.
All such properties are in one word of the tensor, its dispatch key set. So at import we look for
that word in tensors whose key sets torch has told us. The extension then takes a tensor directly
if its word is that of a plain one, and asks `describe` about any other, or about all of them if
the word was not found.

Torch refuses to resize a storage whose memory it has imported, as that of our batches is, and has
no call that allows it. Two fields of the storage decide that: a flag, and the allocator to grow
with. We find them by comparing known storages, and the extension sets them on each new batch to
what torch's own storages have. If they are not found beyond doubt, nothing is written.
"""

import contextlib
import ctypes
from collections.abc import Sequence

import torch

from .. import _core, _system
from . import attribute, is_missing, private

METHODS_MODULE = "torch._tensor"  # Torch defines the Python methods of a tensor here.

_WORD = 8
_LARGEST_KEYS_OFFSET = 256
_STORAGE_HEAD = 88  # bytes of a storage that hold both fields, and that every version has

direct = False  # whether the extension reads tensors without calling `describe`
growable = False  # whether the storage of a batch can grow


_FEATURE = "copying tensors natively"
_is_wrapped = private("torch._C:_functorch.is_functorch_wrapped_tensor", _FEATURE)
_is_functional = private("torch:_is_functional_tensor", _FEATURE)
_is_zero = private("torch:Tensor._is_zerotensor", _FEATURE)
_dispatch_keys = private("torch._C:_dispatch_keys", _FEATURE)
_UNKNOWN = is_missing(_is_wrapped, _is_functional, _is_zero)

# Makes a storage of so many bytes in torch's own shared memory.
new_shared_storage = private("torch:UntypedStorage._new_shared", "workers without slabs")


def base_of(tensor: torch.Tensor) -> object:
    """Returns the tensor that a view keeps alive, or None if it is no view."""
    return attribute(tensor, "_base", _FEATURE)


def why_not_plain(tensor: torch.Tensor) -> str | None:
    """What makes the tensor a job for torch, if anything but its type does."""
    if _UNKNOWN:
        return "this torch does not tell its tensors' kinds"
    if not tensor.is_cpu:
        return "not on the CPU"
    if tensor.requires_grad and torch.is_grad_enabled():
        return "autograd"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "not strided"
    if not _core.handles_dtype(tensor.dtype):
        return f"dtype {tensor.dtype}"
    if _is_wrapped(tensor) or _is_functional(tensor):
        return "function transform"
    if _is_zero(tensor):
        return "zero tensor"
    return None


def lacks_storage(tensor: torch.Tensor) -> bool:
    """Whether a plain tensor reaches past its storage, as it does once that has been freed."""
    if tensor.is_contiguous():
        span = tensor.numel()
    else:
        span = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    end = (tensor.storage_offset() + span) * tensor.element_size()
    return bool(span > 0 and end > tensor.untyped_storage().nbytes())


def describe(tensor: torch.Tensor) -> tuple[int, torch.dtype, Sequence[int], Sequence[int]] | None:
    """Address, dtype, shape and strides, if the bytes are the values. Ignores the type."""
    if why_not_plain(tensor) or tensor.is_conj() or tensor.is_neg() or lacks_storage(tensor):
        return None
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _word_at(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _find_word(address: int, size: int, word: int) -> int:
    return next(at for at in range(0, size - _WORD + 1, _WORD) if _word_at(address + at) == word)


def _probe_keys() -> tuple[int, int, tuple[int, int]]:
    with torch.inference_mode(False):
        plain = torch.empty(2, dtype=torch.complex64, device="cpu")
        others = [plain.conj(), plain.conj().imag]
    with torch.inference_mode():
        inference = torch.empty(2, device="cpu")
    probes = [plain, inference, *others]
    keys = [_dispatch_keys(tensor).raw_repr() for tensor in probes]

    impl_offset = _find_word(id(plain), torch.Tensor.__basicsize__, plain._cdata)
    keys_offset = _find_word(plain._cdata, _LARGEST_KEYS_OFFSET, keys[0])
    confirmed = all(
        _word_at(id(tensor) + impl_offset) == tensor._cdata
        and _word_at(tensor._cdata + keys_offset) == expected
        for tensor, expected in zip(probes, keys, strict=True)
    )
    if (
        not confirmed
        or len(set(keys)) != len(keys)
        or not (describe(plain) and describe(inference))
    ):
        raise LookupError("the dispatch keys are not where they seemed to be")
    return impl_offset, keys_offset, (keys[0], keys[1])


def _storage_head(tensor: torch.Tensor) -> bytes:
    return ctypes.string_at(tensor.untyped_storage()._cdata, _STORAGE_HEAD)


def _probe_storage_fields(imported: torch.Tensor) -> tuple[int, int, int, int, int]:
    """Returns the fields of the extension's `StorageProbe`. Raises if any is in doubt."""
    own, locked = (torch.empty(size, dtype=torch.uint8, device="cpu") for size in (2, 3))
    impl_offset = _find_word(id(own), torch.Tensor.__basicsize__, own._cdata)
    storage_offset = _find_word(own._cdata, _LARGEST_KEYS_OFFSET, own.untyped_storage()._cdata)
    for tensor in (locked, imported):
        impl = _word_at(id(tensor) + impl_offset)
        if impl != tensor._cdata or (
            _word_at(impl + storage_offset) != tensor.untyped_storage()._cdata
        ):
            raise LookupError("the storage is not where it seemed to be")

    before = _storage_head(locked)
    locked.numpy()  # which clears the flag, and changes nothing else
    changes = enumerate(zip(before, _storage_head(locked), strict=True))
    (flag_offset,) = (offset for offset, change in changes if change == (1, 0))

    # The allocator is the only later word that torch's storages share and an imported one lacks.
    heads = (memoryview(_storage_head(tensor)).cast("Q") for tensor in (own, locked, imported))
    ((allocator_offset, allocator),) = (
        (index * _WORD, first)
        for index, (first, second, third) in enumerate(zip(*heads, strict=True))
        if index * _WORD > flag_offset and first == second != 0 and third == 0
    )
    return impl_offset, storage_offset, allocator_offset, flag_offset, allocator


def _bind_storage_fields() -> bool:
    """Lets the extension make storages that can grow, and returns whether that works."""
    with contextlib.suppress(
        AttributeError, LookupError, RuntimeError, StopIteration, TypeError, ValueError
    ):
        imported = torch.frombuffer(bytearray(b"ab"), dtype=torch.uint8)
        _core.bind_storage_fields(_probe_storage_fields(imported))
        _core.allow_growth(imported)
        if bytes(imported.resize_(64)[:2].tolist()) == b"ab":
            return True
    _core.bind_storage_fields(None)
    return False


def _rounds_once(dtype: torch.dtype) -> bool:
    """Whether torch casts a double straight to that type. By way of float, this one is a tie."""
    just_above = 1 + torch.finfo(dtype).eps / 2 + 2**-40
    return torch.tensor(just_above, dtype=torch.float64, device="cpu").to(dtype).item() > 1


def bind(*, use_exchange_api: bool = True) -> None:
    """Connects the extension to this torch."""
    global direct, growable
    _core.set_rounds_once(_rounds_once(torch.float16), _rounds_once(torch.bfloat16))
    exchange = keys = None
    if use_exchange_api:
        exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    _core.bind_torch(describe, _system.has_room, exchange, None)
    if exchange is not None:
        with contextlib.suppress(AttributeError, LookupError, RuntimeError, StopIteration):
            keys = _probe_keys()
    direct = _core.bind_torch(describe, _system.has_room, exchange, keys)
    growable = _bind_storage_fields()


bind()
