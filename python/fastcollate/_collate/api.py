"""`stack`, `pad` and `Collate`."""

import contextlib
import functools
from collections.abc import Iterable, Mapping
from typing import Any, SupportsIndex

import torch

from .. import _core
from .._batch.skeleton import BatchSkeleton
from .._compat import collation, fetching, modes, tensors
from .._compat.eager import eager
from .._errors import ArgumentError, ArgumentTypeError, threads_argument
from .._memory import placement
from .._pickling import PicklesAsArguments, stored_as
from . import routing
from .field import Field, as_column
from .into import stack_into
from .routing import AnyRule
from .rules.base import Rule
from .rules.pad import Pad
from .walk import Walk


@eager
def stack(samples: Iterable[Any], *, out: torch.Tensor | None = None) -> Any:
    """Returns what ``default_collate`` returns, but copies into a reused buffer on several threads.

    The containers, dtypes and values are those that torch gives in the main process. That holds in
    workers too, where torch narrows mixed dtypes. The strides are torch's: the batch is contiguous,
    unless a loader without workers stacks channels-last samples of rank 4 or 5.

    Args:
        samples: Tensors, ndarrays, numbers or strings, or mappings, sequences, named tuples and
            dataclasses of those, nested up to 100 deep.
        out: A tensor to write to, if the samples make one tensor. It must have the batch's shape
            and dtype, and may overlap the samples.

    Raises:
        CollateError: If the samples cannot be batched. The message names the sample and the field.

    Examples:
        >>> stack([{"x": torch.ones(2), "y": 0}, {"x": torch.zeros(2), "y": 1}])
        {'x': tensor([[1., 1.],
                [0., 0.]]), 'y': tensor([0, 1])}
    """
    if type(samples) is not list or not samples:
        if type(samples) is BatchSkeleton:
            return routing.collate(
                samples, placement.choose(None, None, fetching.loader_pins()), {}
            )
        samples = as_column(samples)
    if out is not None:
        return stack_into(samples, out)
    if type(samples[0]) is str and collation.keeps_strings():  # nothing to place
        return samples
    target = placement.choose(None, None, fetching.loader_pins())
    if type(samples[0]) is torch.Tensor and tensors.direct:  # which spares small batches a walk
        is_plain = not (modes.torch_is_watching() or collation.anything_registered())
        try:
            if is_plain and (batch := _core.stack_arrays(tuple(samples), target, None)) is not None:
                return batch
        except MemoryError:
            raise Field(target).out_of_memory(len(samples)) from None
    return Walk(target).collate(samples)


@eager
def pad(samples: Iterable[Any]) -> Any:
    """Like `stack`, but pads ragged arrays and lists of numbers on the right with 0.

    Args:
        samples: As for `stack`. For another fill value or side, or for a mask, use `Pad`.

    Examples:
        >>> pad([{"ids": [1, 2, 3], "y": 0}, {"ids": [4], "y": 1}])
        {'ids': tensor([[1, 2, 3],
                [4, 0, 0]]), 'y': tensor([0, 1])}
    """
    return PADDING._collate_samples(samples, fetching.loader_pins())


class Collate(PicklesAsArguments):
    """A picklable collate function with a rule for each field. With no rules, it equals `stack`.

    A rule is a `Stack`, `Pad`, `Concat`, `Transform` or `Keep`, or any callable that takes the list
    of a field's values. If the field is a container, the first three apply to the arrays, images
    and lists of numbers inside it.

    Args:
        fields: The rules, by key, position or attribute name. A tuple of those names a nested
            field.
        default: The rule for all other fields, in place of `stack`. As the default, `Stack`, `Pad`
            and `Concat` leave numbers and strings to `stack`.
        drop_none: Leave out samples that are None. If no sample is left, the batch is None.
        pin_memory: Whether to build batches in pinned memory, within the memory limit. None pins
            exactly when the loader has ``pin_memory=True``. A worker's batch is pinned as it
            arrives.
        threads: The most threads that copy one batch. By default, this process's share.

    Examples:
        >>> Collate({"ids": Pad(-100)})([{"ids": [1, 2], "y": 0}, {"ids": [3], "y": 1}])
        {'ids': tensor([[   1,    2],
                [   3, -100]]), 'y': tensor([0, 1])}
    """

    def __init__(
        self,
        fields: Mapping[Any, AnyRule] | None = None,
        *,
        default: AnyRule | None = None,
        drop_none: bool = False,
        pin_memory: bool | None = None,
        threads: SupportsIndex | None = None,
    ) -> None:
        if pin_memory is not None and not isinstance(pin_memory, bool):
            raise ArgumentTypeError(f"pin_memory: expected True, False or None, got {pin_memory!r}")
        if fields is not None and not isinstance(fields, Mapping):
            raise ArgumentTypeError(
                f"fields: expected a dict of rules, got {fields!r}. "
                "For one rule for every field, use Collate(default=...)."
            )
        self.fields = dict(fields or {})
        self._routes = routing.make_routes(
            {key: _rule_argument(f"fields[{key!r}]", rule) for key, rule in self.fields.items()}
        )
        self.default = None if default is None else _rule_argument("default", default)
        self.drop_none = bool(drop_none)
        self.pin_memory = pin_memory
        self.threads = None if threads is None else threads_argument(threads)

    @functools.cached_property
    def _routes(self) -> routing.Routes:
        return routing.make_routes(self.fields)

    def _derived_attributes(self) -> set[str]:
        derived = super()._derived_attributes()
        with contextlib.suppress(ArgumentError):
            if "_routes" not in vars(self) or self._routes == routing.make_routes(self.fields):
                return derived
        return derived - {"_routes"}  # `fields` has been edited, which does not change the routes

    @eager
    def __call__(self, samples: Iterable[Any]) -> Any:
        return self._collate_samples(samples, fetching.loader_pins())

    def _collate_samples(self, samples: Iterable[Any], loader_pins: bool) -> Any:
        target = placement.choose(self.pin_memory, self.threads, loader_pins)
        return routing.collate(samples, target, self._routes, self.default, self.drop_none)

    def __repr__(self) -> str:
        shown = [repr(self.fields)] if self.fields else []
        for name in ("default", "drop_none", "pin_memory", "threads"):
            if getattr(self, name) is not getattr(PLAIN, name):
                shown.append(f"{name}={getattr(self, name)!r}")
        return f"Collate({', '.join(shown)})"


@stored_as("DefaultCollate")
class DefaultCollate(Collate):
    """Stands in for ``default_collate``. Unlike `stack`, it narrows mixed dtypes in workers."""

    def _collate_samples(self, samples: Iterable[Any], loader_pins: bool) -> Any:
        target = placement.choose(self.pin_memory, self.threads, loader_pins)
        in_worker = not target.keeps_channels_last
        if type(samples) is list and samples:
            return Walk(target, in_worker).collate(samples)
        return routing.collate(samples, target, {}, narrows=in_worker)

    def __repr__(self) -> str:
        return "optimized(default_collate)"


def _rule_argument(name: str, rule: AnyRule) -> AnyRule:
    if isinstance(rule, type) and issubclass(rule, Rule):
        raise ArgumentTypeError(f"{name}: expected {rule.__name__}(), got the class itself")
    if not callable(rule):
        raise ArgumentTypeError(f"{name}: expected a rule or another callable, got {rule!r}")
    return rule


PLAIN = Collate()
PADDING = Collate(default=Pad())
