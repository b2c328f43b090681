"""Loads samples one by one, and copies each into its row while it is still in cache."""

import contextlib
import threading
from collections.abc import Sized
from typing import Any

from .. import _core, _tensors
from .._collate import containers
from .._collate.prefilled import Hollow, Slot, Tree, edited, getter, restore
from .._errors import add_context
from .._memory import placement
from . import indices as index_tools
from .layout import Layout, RowLayout, agreed, has_keys
from .row_threads import RowThreadPool


class _MismatchError(Exception):
    """The sample is not like those that the batch was laid out for."""


class _Leaf:
    def __init__(self, rows: _core.Rows, kind: type) -> None:
        self.rows, self.kind = rows, kind
        self.tree = Slot(rows.tensor, kind)

    def hollow(self, item: Any, row: int) -> Any:
        if type(item) is not self.kind or not self.rows.write(row, item):
            raise _MismatchError
        return self.tree


class _Branch:
    def __init__(self, like: Any, children: dict[Any, "_Leaf | _Branch"]) -> None:
        self.kind, self.get, self.children = type(like), getter(like), children
        self.keys = containers.keys_of(like)
        self.tree: Tree = {key: child.tree for key, child in children.items()}

    def hollow(self, item: Any, row: int) -> Any:
        if type(item) is not self.kind or not has_keys(item, self.keys):
            raise _MismatchError
        get = self.get
        return edited(
            item, {k: node.hollow(get(item, k), row) for k, node in self.children.items()}
        )


def _allocate(layout: Layout, like: Any, count: int) -> _Leaf | _Branch:
    if isinstance(layout, RowLayout):
        return _Leaf(_core.Rows(count, layout.shape, layout.dtype, placement.choose()), layout.kind)
    get = getter(like)
    return _Branch(
        like, {key: _allocate(sub, get(like, key), count) for key, sub in layout.items()}
    )


class _Builder:
    """The first two samples decide the layout: a field in which they differ is taken as ragged."""

    def __init__(self, count: int) -> None:
        self.samples: list[Any] = [None] * count
        self.whole = set(range(count))  # the rows whose samples are not hollow
        self.root: _Leaf | _Branch | None = None
        self._decided = _tensors.torch_is_watching()
        self._first: int | None = None
        self._lock = threading.Lock()

    def add(self, row: int, sample: Any) -> None:
        self.samples[row] = sample
        if not self._decided and sample is not None:
            with self._lock:
                self._decide(row)
        if self._decided and row != self._first:
            self._copy(row)

    def _decide(self, row: int) -> None:
        if self._first is None:
            self._first = row
        elif not self._decided:
            with contextlib.suppress(MemoryError):  # the collate function will name the field
                first, count = self.samples[self._first], len(self.samples)
                if layout := agreed(first, self.samples[row], count):
                    self.root = _allocate(layout, first, count)
            self._copy(self._first)
            self._decided = True

    def _copy(self, row: int) -> None:
        if self.root:
            try:
                self.samples[row] = self.root.hollow(self.samples[row], row)
            except _MismatchError:
                return
            self.whole.discard(row)

    def finish(self) -> Hollow | list[Any]:
        if self.root is None:
            return self.samples
        tree = self.root.tree
        if not self.whole:
            return Hollow(self.samples, tree, len(self.samples))
        rows = enumerate(self.samples)
        return [sample if row in self.whole else restore(sample, tree, row) for row, sample in rows]


def load(dataset: Any, index: Any) -> Any:
    """``dataset[index]``, with the index in any error."""
    try:
        return dataset[index]
    except Exception as error:
        if isinstance(error, IndexError) and isinstance(index, int) and isinstance(dataset, Sized):
            index_tools.one(index, len(dataset))
        add_context(error, f"while loading index {index!r} of {type(dataset).__name__}")
        raise


def load_and_copy(dataset: Any, indices: list[Any], crew: RowThreadPool) -> Hollow | list[Any]:
    builder = _Builder(len(indices))
    try:
        crew.run(len(indices), lambda row: builder.add(row, load(dataset, indices[row])))
        return builder.finish()
    finally:
        builder.root, builder.samples = None, []  # a traceback must not hold the buffers
