"""What the rules have in common, and the one that does nothing."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch

from ... import _core
from ..._compat import fetching
from ..._compat.eager import eager
from ..._errors import ArgumentTypeError
from ..._memory import placement
from .. import routing
from ..field import as_column


def _differs(value: object, default: object) -> bool:
    """A default of a private type marks an argument that was left out."""
    left_out = type(default).__name__.startswith("_")
    return type(value) is not type(default) if left_out else value != default


class Rule(routing.BaseRule):
    """Subclasses are frozen dataclasses."""

    def __repr__(self) -> str:
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        values = ((f.name, f.default, getattr(self, f.name)) for f in fields if f.init)
        shown = (f"{name}={value!r}" for name, default, value in values if _differs(value, default))
        return f"{type(self).__name__}({', '.join(shown)})"

    def _set(self, **values: object) -> None:
        vars(self).update(values)


class ArrayRule(Rule, routing.ColumnRule):
    @eager
    def __call__(self, samples: Iterable[Any]) -> Any:
        """Applies the rule to whole samples, so that it can be a ``collate_fn`` by itself."""
        return routing.collate(samples, placement.choose(None, None, fetching.loader_pins()), self)


@dataclasses.dataclass(frozen=True, repr=False)
class Keep(Rule):
    """Leaves a field as a list, with an item for each sample."""

    def __call__(self, samples: Iterable[Any]) -> list[Any]:
        return list(as_column(samples))


def dtype_argument(dtype: object) -> None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and _core.handles_dtype(dtype)):
        raise ArgumentTypeError(
            f"dtype: expected a torch dtype such as torch.float32, got {dtype!r}"
        )
