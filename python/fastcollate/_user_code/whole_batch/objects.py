"""Looks into the user's objects without running their code."""

import collections
import os
import sys
import types
from typing import Any, NamedTuple

from ..._errors import Declined
from ..._guards import defining_module
from .indexing import DICT_TYPES
from .values import NotListed

ABSENT: Any = object()
_LIBRARY_FOLDERS = "site-packages", "dist-packages", os.path.dirname(os.__file__), "<frozen"
_PLAIN_LOOKUPS: set[object] = {
    each.__getattribute__ for each in (object, types.SimpleNamespace, tuple, dict, list)
}
_FIELD_TYPES = types.MemberDescriptorType, type(collections.namedtuple("Pair", "first").first)  # type: ignore[attr-defined]


class Super(NamedTuple):
    """Stands for ``super(after, owner)``."""

    after: type
    owner: object


def class_attribute(kind: type, name: str, after: type | None = None) -> Any:
    """Returns what the class or its nearest base defines, unbound, or else `ABSENT`."""
    bases = kind.__mro__
    for base in bases if after is None else bases[bases.index(after) + 1 :]:
        if name in (members := base.__dict__):
            return members[name]
    return ABSENT


def attribute(owner: Any, name: str) -> Any:
    """Returns an attribute, or the `property` that would compute it, or else `ABSENT`."""
    kind = type(owner)
    if kind is types.ModuleType:
        return vars(owner).get(name, ABSENT)
    if kind is Super:
        found, owner = class_attribute(type(owner.owner), name, owner.after), owner.owner
        if type(found) is not types.FunctionType:
            raise NotListed(f"super().{name} is not a plain method")
        return types.MethodType(found, owner)
    if kind.__getattribute__ not in _PLAIN_LOOKUPS:
        raise NotListed(f"{kind.__name__} has its own way to find attributes")
    found = class_attribute(kind, name)
    found_kind = type(found)
    if found is not ABSENT:
        if found_kind is property:
            return found
        if found_kind in _FIELD_TYPES:
            try:
                return found.__get__(owner, kind)
            except AttributeError:
                raise Declined(f"the attribute {name} is not set") from None
        if hasattr(found_kind, "__set__") or hasattr(found_kind, "__delete__"):
            raise NotListed(f"the attribute {name} is computed")
    if kind.__dictoffset__ and (own := owner.__dict__.get(name, ABSENT)) is not ABSENT:
        if type(own) is property:
            raise NotListed(f"the attribute {name} is a property")
        return own
    if found_kind is types.FunctionType:
        return types.MethodType(found, owner)
    if found_kind is staticmethod:
        return found.__func__
    if hasattr(found_kind, "__get__") or (found is ABSENT and hasattr(kind, "__getattr__")):
        raise NotListed(f"{kind.__name__}.{name} is not evaluated for a whole batch")
    return found


def is_followed(function: Any, package: str) -> bool:
    """Returns whether to read the function. Other libraries' code is long, and hardly ever pure."""
    if type(function) is not types.FunctionType:
        return False
    module, file = defining_module(function), function.__code__.co_filename
    if module.partition(".")[0] == package or module == "torch.utils.data.dataset":
        return True
    return not any(folder in file for folder in _LIBRARY_FOLDERS)


def entries_of(value: Any) -> Any:
    """Returns a dict itself, the dict inside a tokenizer's result, and None for anything else."""
    kind = type(value)
    if kind in DICT_TYPES:
        return value
    module = sys.modules.get("transformers.tokenization_utils_base")
    if kind is not getattr(module, "BatchEncoding", None):
        return None
    for name in ("__getitem__", "__getattr__", "__iter__", "keys", "values", "items"):
        if not defining_module(getattr(kind, name)).startswith(("transformers.", "collections")):
            return None
    return entries if type(entries := vars(value).get("data")) is dict else None


def h5py_class(value: Any) -> str:
    """Returns the name of the value's class if that is one of h5py's, or else an empty string."""
    name = type(value).__name__
    return name if type(value) is getattr(sys.modules.get("h5py"), name, None) else ""
