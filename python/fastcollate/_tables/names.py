"""Finds the columns that the user has named, and members of structs such as ``"box.width"``."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from .._errors import ArgumentError, MissingKeyError


class Member(NamedTuple):
    """A column, or a member of the struct in it."""

    column: Any  # the column's name
    position: int
    keys: tuple[str, ...]  # from the column's struct down to the member. Empty for the column


def positions_of(wanted: Sequence[Hashable] | None, names: Sequence[Hashable]) -> list[int]:
    """Returns where each wanted column is among the names. None wants all."""
    places: dict[Hashable, list[int]] = {}
    for position, name in enumerate(names):
        places.setdefault(name, []).append(position)
    for name in places if wanted is None else wanted:
        if name not in places:
            raise MissingKeyError(f"there is no column {name!r}. The columns are {list(names)}.")
        if len(places[name]) > 1:
            raise ArgumentError(f"{len(places[name])} columns have the name {name!r}")
    return [places[name][0] for name in (places if wanted is None else wanted)]


def find_members(
    wanted: Sequence[Hashable] | None, names: Sequence[Hashable]
) -> dict[Hashable, Member]:
    """Returns what each wanted name refers to. A column whose own name has a dot comes first."""
    known = set(names)
    parts = {name: _split(name, known) for name in (names if wanted is None else wanted)}
    positions = positions_of([column for column, _ in parts.values()], names)
    return {
        name: Member(column, position, keys)
        for (name, (column, keys)), position in zip(parts.items(), positions, strict=True)
    }


def _split(name: Hashable, columns: set[Hashable]) -> tuple[Hashable, tuple[str, ...]]:
    words = name.split(".") if isinstance(name, str) else []
    for count in range(len(words), 0, -1):
        if (column := ".".join(words[:count])) in columns:
            return column, tuple(words[count:])
    return name, ()


def without_pandas_index(schema: Any) -> list[str]:
    """Returns the names in an Arrow schema, except those in which pandas has stored an index."""
    index = (schema.pandas_metadata or {}).get("index_columns", ())
    return [name for name in schema.names if name not in index]
