"""Takes each rule to its field."""

import array
import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from .. import _core, _tree
from .._batch.columns import Column, NativeColumn, ValueColumn
from .._batch.selection import Assembled, Selection
from .._batch.skeleton import IN_COLUMN, BatchSkeleton
from .._compat import collation
from .._errors import ArgumentError, CollateError, MissingKeyError, add_context
from .._pickling import PicklesAsArguments
from . import containers, lists, scalars
from .adapters import RecordAdapter, SubclassColumn, TensorAdapter, adapter_for
from .field import Field, as_column, is_image, type_name
from .walk import Walk

AnyRule = Callable[[list[Any]], Any]
Routes = AnyRule | dict[Any, "Routes"]  # a rule, or the routes for some of a container's keys


class BaseRule(PicklesAsArguments):
    """A common base, so that a type checker infers a callable for a dict of different rules."""

    def __call__(self, samples: Any, /) -> Any:
        raise NotImplementedError


class ColumnRule(BaseRule):
    """A rule that makes a tensor of a column of arrays. On a container, it reaches those inside."""

    _keeps_rows = True  # whether its tensor has a row for each sample

    @property
    def _is_plain_stack(self) -> bool:
        """Whether it does just what `stack` does."""
        return False

    @property
    def _stacks_equal_shapes(self) -> bool:
        """Whether it does that for arrays of one shape and dtype."""
        return False

    def _stacked_dtype(self, column: Selection) -> torch.dtype | None:
        """Returns the batch's dtype if the rule only stacks the column, with a safe cast."""
        return None

    def _apply(self, column: Column, field: Field) -> Any:
        """Returns a tensor, or a named tuple that has one as `data`."""
        raise NotImplementedError


class ValueRule(BaseRule):
    """A rule that makes new values of a field's, and may batch those itself."""

    def _collate(self, column: Column, field: Field, stack: Callable[[Column], Any]) -> object:
        raise NotImplementedError


def make_routes(fields: Mapping[object, AnyRule]) -> Routes:
    top: dict[object, Any] = {"": {}}
    for key, rule in fields.items():
        *steps, last = "", *(key if isinstance(key, tuple) else (key,))
        node = top
        for step in steps:
            node = node.setdefault(step, {})
            if not isinstance(node, dict):
                break
        if not isinstance(node, dict) or node.get(last, {}) != {}:
            raise ArgumentError(f"fields: {key!r} overlaps another entry, so a field has two rules")
        node[last] = rule
    routes: Routes = top[""]
    return routes


def rule_at(sample: object, path: _tree.Path, routes: Routes) -> AnyRule | None:
    """Returns the rule that the routes name for the value at that path, or for its container."""
    with contextlib.suppress(CollateError):  # collating the samples will raise it
        for key in path:
            if not isinstance(routes, dict) or not routes:
                break
            routes = _match(sample, routes, Field(_core.Target(1))).get(key, {})
            sample = _tree.child(sample, key)
    return None if isinstance(routes, dict) else routes


def collate(
    samples: Iterable[Any] | BatchSkeleton,
    target: _core.Target,
    routes: Routes,
    default: AnyRule | None = None,
    drop_none: bool = False,
    narrows: bool = False,
) -> object:
    if type(samples) is BatchSkeleton and not collation.anything_registered():
        batch = _stack_selections(samples, target, routes, default)
        if batch is not None:
            return batch
    walk = Walk(target, narrows)
    if type(samples) is BatchSkeleton and samples.columns:  # so none of them is None
        walk.skeleton, column = samples, as_column(samples.samples)
    else:
        column = as_column(
            samples.restore(samples.samples) if type(samples) is BatchSkeleton else samples
        )
        if drop_none:
            walk.numbers = [row for row, sample in enumerate(column) if sample is not None]
            column = [column[row] for row in walk.numbers]
            if not column:
                return None
    if routes == {} and default is None:
        return walk.collate(column)
    return _Router(walk, default).collate(column, routes)


def _stack_selections(
    skeleton: BatchSkeleton, target: _core.Target, routes: Routes, default: AnyRule | None
) -> object:
    """Returns the batch of a flat dict or tuple of selections whose rules at most cast, or None.

    This is a short cut. For such columns, walking and routing would outlast the copies.
    """
    marks, columns = skeleton.samples[0], skeleton.columns
    is_dict = type(marks) is dict
    if not (is_dict or type(marks) is tuple) or not 0 < len(marks) == len(columns):
        return None
    if type(routes) is not dict or (routes and not (is_dict and routes.keys() <= marks.keys())):
        return None
    casts = []
    for key in marks if is_dict else range(len(marks)):
        column, rule, dtype = columns.get((key,)), routes.get(key, default), None
        if type(column) is not Selection and (rule is not None or type(column) is not Assembled):
            return None
        if rule is not None and not (
            isinstance(rule, ColumnRule) and (dtype := rule._stacked_dtype(column))
        ):
            return None
        casts.append((key, column, dtype))
    batch = {}
    for key, column, dtype in casts:
        try:
            if dtype is None:
                batch[key] = stacked = column.stacked(target)
            else:
                row_major = target.with_channels_last(False) if column.kind.rank > 3 else target
                batch[key] = stacked = column.stored.stack_unless_ragged(row_major, dtype)
        except MemoryError:
            raise Field(target).child(marks, key).out_of_memory(len(column)) from None
        if stacked is None:
            return None
    return batch if is_dict else list(batch.values())


def _is_array(item: object) -> bool:
    if isinstance(item, np.ndarray):
        return not scalars.is_listed_array(item)
    return isinstance(item, torch.Tensor)


class _Router:
    """One call of a collate function that has rules."""

    def __init__(self, walk: Walk, default: AnyRule | None) -> None:
        self.walk, self.default = walk, default

    def collate(self, column: Column, routes: Routes) -> Any:
        field = Field(self.walk.target, (), self.walk.numbers)
        if routes != {}:
            return self._route(column, field, routes)
        if self._needs_values(column, field, (list,)):
            return self._restored().collate(self.walk.values(column, field), routes)
        # The default is for the sample's fields, or for the sample if it is only one.
        first = self.walk.native_column(()).specimen() if column[0] is IN_COLUMN else column[0]
        is_record = self._is_record(first) and not isinstance(first, (range, array.array))
        if is_record and lists.column_rank(column, (list,)) is None:
            return self._route(column, field, {})
        return self._rest(column, field, named=lists.is_number(first))

    def _is_record(self, item: object) -> bool:
        if isinstance(item, (torch.Tensor, np.ndarray, int, float, str)):
            return False
        handler = collation.registered_handler(item) if self.walk.has_handler else None
        if isinstance(adapter := adapter_for(item, handler), RecordAdapter):
            return adapter.entries([item], ragged=True) is not None
        return handler is None and _tree.is_container(item)

    def _restored(self) -> "_Router":
        """For values that have no mark of a skeleton inside."""
        return _Router(self.walk.without_skeleton(), self.default)

    def _needs_values(self, column: Column, field: Field, kinds: tuple[type, ...]) -> bool:
        """Whether this may be a list of numbers, of which a skeleton has a column for each."""
        if self.walk.skeleton is None or type(column[0]) not in kinds:
            return False
        inside = self.walk.skeleton.beneath(field.path).values()
        return bool(inside) and all(lists.is_element(each[0]) for each in inside)

    def _each_child(
        self,
        column: Column,
        field: Field,
        routes: dict[object, Routes],
        rule: ColumnRule | None = None,
    ) -> Any:
        """Each gets its route. The others get `rule`, or else the default."""
        adapter = adapter_for(column[0])
        if isinstance(adapter, RecordAdapter) and (entries := adapter.entries(column, ragged=True)):
            return adapter.wrap(self._each_child(entries, field, routes, rule), column)
        first, children = column[0], {}
        if not _tree.is_container(first):
            if first is None or not routes:
                raise field.unsupported(column, 0)
            raise MissingKeyError(
                f"{field.at(0)}: there is a rule for {next(iter(routes))!r}, but this is a "
                f"{type_name(first)}, which has no fields."
            )
        chosen = routes and _match(first, routes, field)
        for key, child in containers.split(column, field).items():
            inner = field.child(first, key)
            if key in chosen:
                children[key] = self._route(child, inner, chosen[key])
            elif rule is not None:
                children[key] = self._apply_to_arrays(rule, child, inner, named=False)
            else:
                children[key] = self._rest(child, inner)
        return _tree.rebuild(first, children)

    def _route(self, column: Column, field: Field, routes: Routes) -> object:
        if not isinstance(routes, dict):
            return self._apply(routes, column, field, named=True)
        if column[0] is IN_COLUMN:
            return self._restored()._route(self.walk.values(column, field), field, routes)
        return self._each_child(column, field, routes)

    def _rest(self, column: Column, field: Field, named: bool = False) -> object:
        if self.default is None:
            return self.walk.collate(column, field.trail)
        return self._apply(self.default, column, field, named)

    def _apply(self, rule: AnyRule, column: Column, field: Field, named: bool) -> Any:
        """`named`: the user picked the rule for this very field."""
        if isinstance(rule, ColumnRule):
            return self._apply_to_arrays(rule, column, field, named)
        if isinstance(rule, ValueRule):
            return self._apply_to_values(rule, column, field, named)
        values = list(self.walk.values(column, field))
        try:
            return rule(values)
        except Exception as error:
            add_context(
                error, f"in the rule for {f'field {field.name}' if field.trail else 'samples'}"
            )
            raise

    def _apply_to_values(
        self, rule: ValueRule, column: Column, field: Field, named: bool
    ) -> object:
        marked = column[0] is IN_COLUMN
        values = self.walk.native_column(field.trail) if marked else self.walk.values(column, field)
        if not named and lists.is_number(values[0]):
            return self.walk.collate(column, field.trail)
        walk = self.walk.without_skeleton()
        return rule._collate(values, field, lambda results: walk.collate(results, field.trail))

    def _apply_to_arrays(
        self, rule: ColumnRule, column: Column, field: Field, named: bool
    ) -> object:
        kinds = (list, tuple) if named else (list,)
        values, first = column, column[0]
        if first is IN_COLUMN:
            values = native = self.walk.native_column(field.trail)
            first = native.specimen()
        if isinstance(values, Selection) and values.kind.rank:
            return self._copy_or_explain(rule, values, first, field)
        is_array, is_number = _is_array(first), lists.is_number(first)
        if self._needs_values(column, field, kinds) or (
            values is not column
            and (type(values) is ValueColumn or not (is_array or is_number) or adapter_for(first))
        ):
            restored = self.walk.values(column, field)
            return self._restored()._apply_to_arrays(rule, restored, field, named)

        if is_array:
            takes = named or first.ndim > 0
        elif is_number:
            takes = named and not rule._is_plain_stack
        elif isinstance(first, (list, tuple)):
            takes = type(first) in kinds and lists.column_rank(column, kinds) is not None
        else:
            takes = is_image(first) or isinstance(first, (range, array.array))
        if takes:
            return self._copy_or_explain(rule, values, first, field)
        if self._is_record(first):
            return self._each_child(column, field, {}, rule)
        if named and not is_number:
            raise field.unsupported(column, 0, f"an array or a list of numbers for {rule!r}")
        return self.walk.collate(column, field.trail)

    def _copy_or_explain(
        self, rule: ColumnRule, column: Column, first: object, field: Field
    ) -> object:
        try:
            return self._copy(rule, column, first, field)
        except MemoryError:
            raise field.out_of_memory(len(column)) from None

    def _copy(self, rule: ColumnRule, column: Column, first: Any, field: Field) -> object:
        if type(column) not in (list, tuple) and isinstance(column, NativeColumn):
            unchanged = (
                rule._stacks_equal_shapes and self.walk.native and _is_array(first) and first.ndim
            )
            batch = column.stacked(field.target.with_channels_last(False)) if unchanged else None
            return rule._apply(column, field) if batch is None else batch
        adapter = adapter_for(first)
        if not (adapter and isinstance(adapter, TensorAdapter) and adapter.takes(column)):
            return rule._apply(column, field)
        batch = rule._apply(SubclassColumn(column), field)
        data = adapter.wrap(
            batch if isinstance(batch, torch.Tensor) else batch.data,
            column,
            lambda meta: self.walk.collate(meta, field.trail),
            rule._keeps_rows,
        )
        return data if isinstance(batch, torch.Tensor) else batch._replace(data=data)


def _match(container: object, routes: dict[object, Routes], field: Field) -> dict[object, Routes]:
    """Returns the routes by the container's own keys. A position may be negative, or a name."""
    keys = _tree.keys(container)
    aliases: dict[object, int] = {}
    names: Sequence[str] = getattr(container, "_fields", ()) if isinstance(container, tuple) else ()
    if isinstance(keys, range):
        aliases = {key - len(keys): key for key in keys} | {n: key for key, n in enumerate(names)}
    chosen = {}
    for name, route in routes.items():
        key = aliases.get(name, name)
        if key not in keys:
            listed = ", ".join(map(repr, (names or keys)[:50]))
            raise MissingKeyError(
                f"{field.at(0)}: there is a rule for {name!r}, but the fields are [{listed}]."
            )
        if key in chosen:
            raise ArgumentError(
                f"fields: two entries name field {field.child(container, key).name}"
            )
        chosen[key] = route
    return chosen
