"""The one definition of a container, and the ways to read, edit and rebuild a sample.

A container is a mapping, a sequence other than a string, or a dataclass. A path is the keys that
lead from the top of a sample to a value. Nothing here changes the container that it is given.
"""

import collections
import copy
import dataclasses
from collections.abc import Callable, Hashable, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

from . import _core

Path = tuple[Hashable, ...]

_BUILT_IN = {tuple, list, dict, collections.OrderedDict, collections.defaultdict}


def is_container(value: object) -> bool:
    if isinstance(value, Mapping | Sequence):
        return not isinstance(value, str | bytes)
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def is_editable(value: object) -> bool:
    """Returns whether the value is a container that `with_children` copies faithfully."""
    kind = type(value)
    if kind in _BUILT_IN:
        return True
    if isinstance(value, tuple):
        return hasattr(value, "_fields") and not getattr(value, "__dict__", None)
    if collections.UserDict in kind.__mro__:
        # Hugging Face's BatchEncoding and BatchFeature add only other ways to index.
        owners = (getattr(kind, name).__module__ for name in ("__getitem__", "__setitem__"))
        return all(owner.partition(".")[0] in ("collections", "transformers") for owner in owners)
    return dataclasses.is_dataclass(kind) and not isinstance(value, Mapping | Sequence)


def keys(container: Any) -> Sequence[Any]:
    """Returns a mapping's keys, a sequence's positions or a dataclass's field names."""
    if isinstance(container, (tuple, list)):
        return range(len(container))
    if isinstance(container, (dict, Mapping)):
        return list(container.keys())  # a TensorDict iterates over its rows
    if isinstance(container, Sequence):
        return range(len(container))
    return [f.name for f in dataclasses.fields(container) if hasattr(container, f.name)]


def has_items(container: object) -> bool:
    """Returns whether the container's children are items, and not a dataclass's attributes."""
    return isinstance(container, (tuple, list, dict, Mapping, Sequence))


def child(container: Any, key: Any) -> Any:
    return container[key] if has_items(container) else getattr(container, key)


def with_children(container: Any, changes: dict[Any, object]) -> Any:
    """Returns a shallow copy of an editable container, with other values at some keys."""
    kind = type(container)
    if kind is dict:
        return container | changes
    if isinstance(container, (tuple, list)):
        values = list(container)
        for position, value in changes.items():
            values[position] = value
        return values if kind is list else tuple.__new__(kind, values)
    result = copy.copy(container)
    for key, value in changes.items():
        if isinstance(container, Mapping):
            result[key] = value
        else:
            object.__setattr__(result, key, value)
    return result


def find(tree: Any, path: Path) -> Any:
    """Returns the value at the path, or None unless that leads through editable containers."""
    for key in path:
        if type(tree) is dict:
            tree = tree.get(key)
        elif is_editable(tree) and key in keys(tree):
            tree = child(tree, key)
        else:
            return None
    return tree


def replace(tree: object, values: Mapping[Path, object]) -> Any:
    """Returns the tree with other values at paths that `find` can follow, copying containers."""
    if () in values:
        return values[()]
    changes: dict[Hashable, object] = {}
    deeper: dict[Hashable, dict[Path, object]] = {}
    for path, value in values.items():
        if len(path) == 1:
            changes[path[0]] = value
        else:
            deeper.setdefault(path[0], {})[path[1:]] = value
    for key, inner in deeper.items():
        changes[key] = replace(child(tree, key), inner)
    return with_children(tree, changes) if changes else tree


def _is_opaque(value: object) -> bool:
    return not is_editable(value)


def _ends_here(tree: object, outer: tuple[object, ...]) -> bool:
    return len(outer) >= _core.MAX_DEPTH or any(tree is each for each in outer)


def flatten(tree: object, is_leaf: Callable[[object], bool] = _is_opaque) -> dict[Path, Any]:
    """Returns the leaves by path. A container inside itself, or nested too deeply, is a leaf."""
    leaves: dict[Path, object] = {}
    pending: list[tuple[object, Path, tuple[object, ...]]] = [(tree, (), ())]
    while pending:
        node, path, outer = pending.pop()
        if is_leaf(node) or _ends_here(node, outer):
            leaves[path] = node
        else:
            outer = (*outer, node)
            pending += [(child(node, key), (*path, key), outer) for key in reversed(keys(node))]
    return leaves


def map_leaves(
    tree: object,
    function: Callable[[Path, Any], object],
    is_leaf: Callable[[object], bool] = _is_opaque,
    _path: Path = (),
    _outer: tuple[object, ...] = (),
) -> Any:
    """Returns the tree with ``function(path, leaf)`` in place of each leaf that `flatten` gives."""
    if is_leaf(tree) or _ends_here(tree, _outer):
        return function(_path, tree)
    outer = (*_outer, tree)
    children = {
        key: map_leaves(child(tree, key), function, is_leaf, (*_path, key), outer)
        for key in keys(tree)
    }
    return with_children(tree, children) if is_editable(tree) else rebuild(tree, children)


def rebuild(like: Any, children: dict[Any, object]) -> Any:
    """Returns those children in the kind of container that ``default_collate`` makes of `like`."""
    if type(like) is dict:
        return children
    values: list[Any] = list(children.values())
    if isinstance(like, tuple):
        return type(like)(*values) if hasattr(like, "_fields") else values
    if type(like) is list:
        return values
    if not has_items(like):  # not through __init__: a __post_init__ is written for one sample
        return with_children(like, children)
    plain = children if isinstance(like, Mapping) else values
    try:
        if not isinstance(like, MutableMapping | MutableSequence):
            return type(like)(plain)
        return _refilled(like, children)
    except TypeError:
        return plain


def _refilled(like: Any, children: dict[Hashable, object]) -> object:
    """Returns a copy with those children. It keeps attributes that a constructor would not."""
    batch = copy.copy(like)
    attributes = getattr(like, "__dict__", {})
    if attributes is like:  # its items are its attributes
        object.__setattr__(batch, "__dict__", batch)
    else:
        for name, value in attributes.items():
            if isinstance(value, (dict, list)) and vars(batch).get(name) is value:
                vars(batch)[name] = copy.copy(value)  # it may be where `like` keeps its items
    if isinstance(like, MutableMapping):
        batch.update(children)
        for key in children.keys() & attributes.keys():
            if attributes[key] is like[key]:  # an attribute that mirrors an item
                vars(batch)[key] = batch[key]
    else:
        for position, value in children.items():
            batch[position] = value
    return batch
