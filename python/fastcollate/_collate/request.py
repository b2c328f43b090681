"""What a dataset may know of the collate function that will get its batch."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from .. import _core, _tree
from .._batch.layout import Layout, without_aliased
from .._compat import collation, modes
from .._memory import placement
from .api import PADDING, PLAIN, Collate, pad, stack
from .default_first import UNPINNED, DefaultFirst, collate_default_first, obstacle_in
from .replacement import Replacement, collate_with
from .routing import ColumnRule, rule_at
from .rules.base import ArrayRule, Keep
from .stand_in import state_of

# To a dataset, a replacement has these rules: it may pass the samples on to the library's code.
_KEEPING = Collate(default=Keep())
_KEEPING_PINNED = Collate(default=Keep(), pin_memory=True)


class BatchRequest(NamedTuple):
    """One of our collate functions, which takes a `BatchSkeleton` in place of the samples."""

    collate: Collate
    loader_pins: bool
    replacement: Replacement | None = None  # which then collates in place of `collate`
    user_function: DefaultFirst | None = None  # which then gets the batch of `collate`

    def target(self) -> _core.Target:
        return placement.choose(self.collate.pin_memory, self.collate.threads, self.loader_pins)

    def __call__(self, samples: Iterable[Any]) -> object:
        if self.replacement is not None:
            return collate_with(self.replacement, samples, self.loader_pins)
        if self.user_function is not None:
            return collate_default_first(self.user_function, samples)
        return self.collate._collate_samples(samples, self.loader_pins)

    def always_pinning(self) -> Callable[[Any], object]:
        """Returns a copy of the collate function that builds its batches in pinned memory."""
        assert self.user_function is None  # whose `collate` never pins
        if self.replacement is None:
            collate = copy.copy(self.collate)
            collate.pin_memory = True
            return collate
        replacement = type(self.replacement)(state_of(self.replacement)["original"])
        state_of(replacement).update(state_of(self.replacement), pin_memory=True)
        return replacement

    @property
    def shows_values(self) -> bool:
        """Whether a rule passes some field's values on to the user, or to the user's code."""
        rules = *self.collate.fields.values(), self.collate.default
        return not all(rule is None or isinstance(rule, ColumnRule) for rule in rules)

    @property
    def only_stacks(self) -> bool:
        return not self.collate.fields and self.collate.default is None

    def stacked_fields(self, layout: Layout, sample: object) -> Layout:
        """The fields whose rows, once in a buffer, are their batch."""
        stacked = {}
        for path, field in layout.items():
            rule = rule_at(sample, path, self.collate._routes) or self.collate.default
            if has_handler(sample, path):
                continue
            if rule is None and len(field.shape) > 3 and self.target().keeps_channels_last:
                channels_last = _core.is_channels_last(_tree.find(sample, path))
                stacked[path] = field._replace(channels_last=channels_last)
            elif rule is None or (isinstance(rule, ColumnRule) and rule._stacks_equal_shapes):
                stacked[path] = field
        return without_aliased(stacked, sample) if self.shows_values else stacked


def has_handler(sample: object, path: _tree.Path) -> bool:
    """Whether a registered collate function gets the value at that path."""
    if not collation.anything_registered():
        return False
    around = (_tree.find(sample, path[:depth]) for depth in range(len(path) + 1))
    return any(map(collation.registered_handler, around))


def is_ours(collate_fn: object) -> bool:
    """Returns whether this is one of our collate functions, unchanged."""
    return request_for(collate_fn, even_if_watched=True) is not None


def request_for(
    collate_fn: object, loader_pins: bool = False, *, even_if_watched: bool = False
) -> BatchRequest | None:
    """Returns the request, or None unless the function is ours, unchanged, and may copy now."""
    if not even_if_watched and modes.torch_is_watching():
        return None
    if collate_fn is stack or collate_fn is pad:
        return BatchRequest(PLAIN if collate_fn is stack else PADDING, loader_pins)
    if isinstance(collate_fn, Replacement):
        pins = state_of(collate_fn).get("pin_memory")
        return BatchRequest(_KEEPING_PINNED if pins else _KEEPING, loader_pins, collate_fn)
    if isinstance(collate_fn, Collate) and type(collate_fn).__call__ is Collate.__call__:
        return BatchRequest(collate_fn, loader_pins)
    if isinstance(collate_fn, ArrayRule) and type(collate_fn).__call__ is ArrayRule.__call__:
        return BatchRequest(Collate({(): collate_fn}), loader_pins)
    if isinstance(collate_fn, DefaultFirst) and not obstacle_in(collate_fn):
        return BatchRequest(UNPINNED, loader_pins, None, collate_fn)
    return None
