"""Takes each of a `Collate`'s rules to its field."""

import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from .._errors import (
    ArgumentError,
    ArgumentTypeError,
    MissingKeyError,
    add_context,
)
from . import arrays, containers, lists
from .field import Column, Field, is_image, type_name
from .prefilled import Slot, Tree, restore
from .rules.base import ArrayRule, Keep
from .rules.stack import Stack
from .walk import Walk, handler_for

AnyRule = Callable[[list[Any]], Any]
Routes = AnyRule | dict[Any, "Routes"]  # a rule, or the routes for some of a container's keys


def rule_argument(name: str, rule: Any) -> AnyRule:
    if isinstance(rule, type) and issubclass(rule, (ArrayRule, Keep)):
        raise ArgumentTypeError(f"{name}: expected {rule.__name__}(), got the class itself")
    if not callable(rule):
        raise ArgumentTypeError(f"{name}: expected a rule or another callable, got {rule!r}")
    return rule  # type: ignore[no-any-return]


def make_routes(fields: Mapping[Any, Any]) -> Routes:
    top: dict[Any, Any] = {"": {}}
    for key, rule in fields.items():
        *steps, last = "", *(key if isinstance(key, tuple) else (key,))
        node = top
        for step in steps:
            node = node.setdefault(step, {})
            if not isinstance(node, dict):
                break
        if not isinstance(node, dict) or node.get(last, {}) != {}:
            raise ArgumentError(f"fields: {key!r} overlaps another entry, so a field has two rules")
        node[last] = rule_argument(f"fields[{key!r}]", rule)
    return top[""]  # type: ignore[no-any-return]


def _is_array(item: Any) -> bool:
    if isinstance(item, np.ndarray):
        return not arrays.holds_strings(item)
    return isinstance(item, torch.Tensor) or (type(item) is Slot and not item.is_number)


def _has_dimensions(item: Any) -> bool:
    return bool(item.batch.ndim > 1 if type(item) is Slot else item.ndim)


class Router:
    """One call of a `Collate` that has rules. `tree` says where hollow samples have their slots."""

    def __init__(self, walk: Walk, default: AnyRule | None, tree: Tree | None) -> None:
        self.walk, self.default, self.tree = walk, default, tree

    def collate(self, column: Column, routes: Routes) -> Any:
        field = Field(self.walk.target, (), self.walk.numbers)
        if routes != {}:
            return self._route(column, field, routes)
        # The default is for the sample's fields, or for the sample if it is only one.
        is_record = self._is_record(column[0]) and not isinstance(column[0], (range, array.array))
        if is_record and lists.column_rank(column, (list,)) is None:
            return self._route(column, field, {})
        return self._rest(column, field, named=lists.is_number(column[0]))

    @staticmethod
    def _is_record(item: Any) -> bool:
        return containers.is_container(item) and handler_for(item) is None

    def _route(self, column: Column, field: Field, routes: Routes) -> Any:
        if not isinstance(routes, dict):
            return self._apply(routes, column, field, named=True)
        first = column[0]
        if first is None:
            raise field.unsupported(column, 0)
        if not containers.is_container(first):
            kind = type_name(self._real(column, field)[0])
            raise MissingKeyError(
                f"{field.at(0)}: there is a rule for {next(iter(routes))!r}, but this is a {kind}, "
                "which has no fields."
            )
        keys, columns = containers.split(column, field)
        chosen = _match(first, keys, routes, field)
        values = []
        for key, child in zip(keys, columns, strict=True):
            inner = field.child(first, key)
            values.append(
                self._route(child, inner, chosen[key])
                if key in chosen
                else self._rest(child, inner)
            )
        return containers.rebuild(first, keys, values)

    def _rest(self, column: Column, field: Field, named: bool = False) -> Any:
        if self.default is None:
            return self.walk.collate(column, field.trail)
        return self._apply(self.default, column, field, named)

    def _apply(self, rule: AnyRule, column: Column, field: Field, named: bool) -> Any:
        """`named`: the user picked the rule for this very field."""
        if isinstance(rule, ArrayRule):
            return self._apply_to_arrays(rule, column, field, named)
        items = list(self._real(column, field))
        if isinstance(rule, Keep):
            return items
        try:
            return rule(items)
        except Exception as error:
            add_context(
                error, f"in the rule for {f'field {field.name}' if field.trail else 'samples'}"
            )
            raise

    def _apply_to_arrays(self, rule: ArrayRule, column: Column, field: Field, named: bool) -> Any:
        first = column[0]
        if type(first) is Slot and rule._stacks_equal_shapes and _has_dimensions(first):
            return self.walk.collate(column, field.trail)
        if _is_array(first):
            takes = named or _has_dimensions(first)
        elif lists.is_number(first):
            takes = named and rule != Stack()
        elif isinstance(first, (list, tuple)):
            kinds = (list, tuple) if named else (list,)
            takes = type(first) in kinds and lists.column_rank(column, kinds) is not None
        else:
            takes = is_image(first) or isinstance(first, (range, array.array))

        if takes:
            try:
                return rule._apply(self._real(column, field), field)
            except MemoryError:
                raise field.out_of_memory(len(column)) from None
        if self._is_record(first):
            keys, columns = containers.split(column, field)
            values = []
            for key, child in zip(keys, columns, strict=True):
                values.append(self._apply_to_arrays(rule, child, field.child(first, key), False))
            return containers.rebuild(first, keys, values)
        if named and not lists.is_number(first):
            raise field.unsupported(column, 0, f"an array or a list of numbers for {rule!r}")
        return self.walk.collate(column, field.trail)

    def _real(self, column: Column, field: Field) -> Column:
        """With rows in place of any slots."""
        tree = self.tree
        for _, key in field.trail:
            tree = tree.get(key) if isinstance(tree, dict) else None
        return (
            column
            if tree is None
            else [restore(item, tree, row) for row, item in enumerate(column)]
        )


def _match(
    container: Any, keys: Sequence[Any], routes: dict[Any, Routes], field: Field
) -> dict[Any, Routes]:
    """The routes by the container's own keys. A position may be negative, or a field's name."""
    aliases = {}
    names = getattr(container, "_fields", ()) if isinstance(container, tuple) else ()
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
