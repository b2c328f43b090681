"""Has torch's own ``default_collate`` return a batch that we build, with no patch to torch.

That function rebuilds a named tuple by calling its class on the collated fields, and leaves strings
as they are. So it gets one named tuple whose only field is a string that carries a function. The
class's constructor returns that function's result in place of an instance.
"""

import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._guards import defining_module
from . import collation, private
from .eager import eager

_MODULE, _FEATURE = "torch.utils.data._utils.collate", "building batches for default_collate"
_default_collate = private(f"{_MODULE}:default_collate", _FEATURE)
_collate = private(f"{_MODULE}:collate", _FEATURE)


class _Carrier(str):
    build: Callable[[], object]


class _Sample(tuple[_Carrier]):
    __slots__ = ()
    _fields = ("carrier",)

    @eager
    def __new__(cls, carriers: Sequence[_Carrier]) -> Any:
        return carriers[0].build()


class PendingBatch:
    """Passes for a list of samples, but only to ``len`` and to ``default_collate``.

    Args:
        build: Returns what ``default_collate`` is to return.
    """

    __slots__ = "_rows", "_sample"

    def __init__(self, build: Callable[[], object], rows: int) -> None:
        carrier = _Carrier()
        carrier.build = build
        self._sample, self._rows = tuple.__new__(_Sample, (carrier,)), rows

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, row: int) -> _Sample:
        return self._sample

    def __iter__(self) -> Iterator[_Sample]:
        return iter((self._sample,))


_SPECIMEN: PendingBatch = PendingBatch(lambda: _SPECIMEN, 2)


def _checked_code() -> tuple[types.CodeType, types.CodeType] | tuple[None, None]:
    """Returns the code of torch's two functions, if they are its own and work as described."""
    if all(defining_module(each) == _MODULE for each in (_default_collate, _collate)):
        try:
            if _collate(_SPECIMEN, collate_fn_map=collation.STOCK_HANDLERS) is _SPECIMEN:
                return _default_collate.__code__, _collate.__code__
        except (TypeError, AttributeError, LookupError, RuntimeError):
            pass
    return None, None


_DEFAULT_CODE, _COLLATE_CODE = _checked_code()


def is_default_collate(function: object) -> bool:
    """Returns whether this is torch's function, with no patch that would notice a pending batch."""
    if type(function) is not types.FunctionType or function.__code__ is not _DEFAULT_CODE:
        return False
    names, sample = function.__globals__, _SPECIMEN[0]
    return (
        _collate.__code__ is _COLLATE_CODE
        and names.get("collate") is _collate
        and names.get("default_collate_fn_map") is collation.HANDLERS
        and not (
            collation.anything_registered()
            and (
                not collation.keeps_strings()
                or collation.registered_handler(sample)
                or collation.registered_handler(sample[0])
            )
        )
    )
