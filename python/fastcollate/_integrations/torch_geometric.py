"""PyG's ``Batch``, from a list of ``Data`` or straight from an ``InMemoryDataset``'s store."""

import copy
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Batch, Data, Dataset, InMemoryDataset
from torch_geometric.data.data import BaseData
from torch_geometric.data.separate import separate
from torch_geometric.loader.dataloader import Collater

from .. import _core
from .._batch.columns import Column, Indices, NativeColumn
from .._batch.comparing import same
from .._batch.skeleton import IN_COLUMN, BatchSkeleton, as_samples
from .._collate.adapters import Adapter
from .._collate.replacement import Replacement
from .._collate.request import BatchRequest
from .._collate.stand_in import state_of
from .._compat import graphs as pyg
from .._errors import Declined
from .._guards import Guards, defining_module
from .._memory import fallbacks
from .._pickling import stored_as
from .._readers import indices as index_tools
from .._readers.columns import GATHERED
from .._readers.protocol import Finding, Reader
from .._readers.resolver import checked
from .._trust import FirstUseCheck, by_library
from .graph_joining import (
    DATA_METHODS,
    SHIFTED_DTYPES,
    GraphTensors,
    Joined,
    assemble_batch,
    batch_from_list,
    counts_nodes,
    is_index_key,
    join_tensors,
    may_be_channels_last,
)

_BLANK = Data()


def _is_view(value: object, stored: object, bounds: Any, row: int, dim: int) -> bool:
    """Returns whether the value is that graph's part of the stored tensor, and not a copy."""
    if type(value) is not torch.Tensor or type(stored) is not torch.Tensor:
        return False
    if not _core.layout_of(value) or not _core.layout_of(stored) or value.dtype != stored.dtype:
        return False
    start, end = bounds[row : row + 2].tolist()
    return value.is_set_to(stored.narrow(dim, start, end - start))


class _Store:
    """An ``InMemoryDataset``'s store as it is now, and how each of its attributes is gathered.

    Attributes:
        obstacle: Why the graphs must be loaded one by one, or else an empty string.
        gathered: Marks the graphs that PyG would have put in its `cache`, but for us.
    """

    def __init__(self, dataset: InMemoryDataset) -> None:
        self.guards = guards = Guards()
        self.length = dataset.len()
        self.graph = copy.copy(guards.attribute(dataset, pyg.STORE))
        record, self._counts = pyg.stored_attributes(dataset)
        guards.attribute(dataset, "slices")
        for entries in (record, dataset.slices):
            guards.contents(entries)
        guards.item(vars(pyg.storage_of(dataset)), pyg.NODE_COUNTS)
        self.slices = dict(dataset.slices)
        self.cache: list[object] | None = None
        self.gathered = np.zeros(self.length, bool)
        self._attributes = {key: record[key] for key in self.slices if record.get(key) is not None}
        self._counted = counts_nodes(self._attributes) or ""
        self.obstacle = self._find_obstacle()

    def _find_obstacle(self) -> str:
        for key, stored in self._attributes.items():
            if type(stored) is list and set(map(type, stored)) == {str}:
                continue
            bounds = self.slices[key]
            if type(stored) is not torch.Tensor or type(bounds) is not torch.Tensor:
                return f"attribute {key!r} is not a tensor or a string"
            if "batch" in key:
                return f"PyG shifts attribute {key!r} by its own values"
            self.guards.attribute(stored, "requires_grad")
            if not _core.layout_of(stored) or not stored.ndim or may_be_channels_last(stored):
                return f"attribute {key!r} is not a plain, row-major tensor on the CPU"
            if bounds.ndim != 1 or bounds.dtype is not torch.int64:
                return f"attribute {key!r} is not cut along one dimension"
            if is_index_key(key) and stored.dtype not in SHIFTED_DTYPES:
                return f"attribute {key!r} is an index of {stored.dtype}"
        if self._counts is not None:
            is_counted = set(map(type, self._counts)) == {int}
        else:  # Without one of these, PyG may add no `batch`.
            is_counted = type(self._attributes.get(self._counted)) is torch.Tensor and any(
                key in self._attributes for key in ("x", "pos", "edge_index")
            )
        return "" if is_counted else "no attribute tells each graph's number of nodes"

    def fill_cache(self) -> None:
        """Puts the graphs that were gathered in the cache, as PyG would have done then."""
        for row in np.flatnonzero(self.gathered).tolist():
            if self.cache is not None and self.cache[row] is None:
                graph = self.graph
                self.cache[row] = separate(type(graph), graph, row, self.slices, decrement=False)

    def has_as_stored(self, graph: object, row: int) -> bool:
        """Returns whether a graph from the cache is still a mere view of the store."""
        if type(graph) is not type(self.graph):
            return False
        expected = self._attributes | ({} if self._counts is None else {"num_nodes": self._counts})
        (attributes,) = pyg.attributes_of([graph])
        return list(attributes) == list(expected) and all(
            attributes[key] is stored[row]
            if type(stored) is list
            else _is_view(attributes[key], stored, self.slices[key], row, -is_index_key(key))
            for key, stored in expected.items()
        )

    def _tensors(self, key: str, stored: torch.Tensor, rows: Indices) -> GraphTensors:
        order, changed_format = list(range(stored.ndim)), may_be_channels_last(stored)
        if dim := order[-1] if is_index_key(key) else 0:
            order[0], order[dim], stored = dim, 0, stored.transpose(0, dim)
        # A tensor's memory can move, as when it is shared, so no view of it is kept.
        storage = _core.read_storage((stored,))
        bounds = _core.read_storage((self.slices[key].numpy(),))
        if storage is None or bounds is None or changed_format:
            raise Declined(f"attribute {key!r} has changed in place")
        sources = storage.lists(bounds, None, rows)
        return GraphTensors(sources, order, dim, sources.lengths(0))

    def batch(
        self, rows: Indices, follow: Collection[str], exclude: Collection[str], target: _core.Target
    ) -> object:
        """Returns the ``Batch`` of the graphs at those rows, or raises `Declined`."""
        if self.obstacle:
            raise Declined(self.obstacle)
        tensors = {
            key: self._tensors(key, stored, rows)
            for key, stored in self._attributes.items()
            if type(stored) is not list
        }
        counts = None if self._counts is None else [self._counts[row] for row in rows.tolist()]
        nodes = tensors[self._counted].sizes if counts is None else np.array(counts, np.int64)
        attributes: dict[str, Joined | list[int]] = {}
        for key, stored in self._attributes.items():
            if key in exclude or key == "ptr":
                continue
            if key not in tensors:
                each = _core.copy_array(np.arange(len(rows) + 1, dtype=np.int64), target)
                attributes[key] = Joined([stored[row] for row in rows.tolist()], each, None)
            elif joined := join_tensors(tensors[key], nodes if is_index_key(key) else None, target):
                attributes[key] = joined
            else:
                raise Declined(f"attribute {key!r} has changed in place")
        if counts is not None and "num_nodes" not in exclude:
            attributes["num_nodes"] = counts
        return assemble_batch(type(self.graph), attributes, nodes, len(rows), follow, target)


class _StoredGraphs(NativeColumn):
    """Graphs that lie end to end in an ``InMemoryDataset``, at `rows` of its store."""

    def __init__(self, dataset: InMemoryDataset, store: _Store, rows: Indices) -> None:
        self._dataset, self._store, self._rows = dataset, store, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: Any) -> Any:
        return self._dataset.get(int(self._rows[row]))

    def __iter__(self) -> Iterator[object]:
        return map(self._dataset.get, self._rows.tolist())

    def specimen(self) -> object:
        return _BLANK

    def sources(self) -> None:
        return None

    def stacked(self, target: _core.Target) -> Any:
        return _ADAPTER.collate_natively(self, target)

    def batch(self, follow: Collection[str], exclude: Collection[str], target: _core.Target) -> Any:
        """Returns the ``Batch`` of the cached graphs where there are any, as PyG does."""
        store, rows = self._store, self._rows.tolist()
        if (cache := pyg.graph_cache(self._dataset, store.length)) is not store.cache:
            store.cache, store.gathered = cache, np.zeros(store.length, bool)
        cached = [row for row in rows if cache[row] is not None]
        if len(cached) == len(rows):  # To batch them all is quicker than to check each.
            return batch_from_list([cache[row] for row in rows], follow, exclude, target)
        try:
            if cached and not all(store.has_as_stored(cache[row], row) for row in cached):
                raise Declined("the dataset's cache has other graphs than its store")
            batch = store.batch(self._rows, follow, exclude, target)
        except Declined as cause:
            fallbacks.count("graphs loaded one by one", str(cause))
            return batch_from_list(list(self), follow, exclude, target)
        store.gathered[self._rows] = True
        return batch


def _described(batch: Batch) -> list[object]:
    return [type(batch), batch.to_dict(), *pyg.layout_of(batch.stores[0])]


def _agrees_with_library() -> bool:
    def graph(nodes: int, **more: object) -> object:
        edges = torch.arange(2 * nodes).view(2, -1) % nodes
        faces, planes = edges[[0, 1, 0]].int(), torch.ones(2, nodes, dtype=torch.float16).T
        more |= {"face": faces, "pos": planes, "mask": torch.ones(nodes, dtype=torch.bool)}
        more |= {"y": torch.tensor(nodes), "name": "g"}
        return by_library(Data, torch.ones(nodes, 2), edges, **more)

    target = _core.Target(1)
    for graphs in ([graph(2), graph(3)], [graph(n, num_nodes=n + 1) for n in (2, 3)]):
        dataset = by_library(InMemoryDataset)
        dataset.data, dataset.slices = by_library(InMemoryDataset.collate, graphs)
        by_library(pyg.read_private_names, dataset, Batch)
        stored = by_library(list, map(dataset.get, (1, 0)))
        try:
            listed = batch_from_list(graphs, ["x"], [], target)
            gathered = _Store(dataset).batch(np.array([1, 0], np.int64), ["x"], [], target)
        except Declined:
            return False
        for ours, given in ((listed, graphs), (gathered, stored)):
            theirs = by_library(Batch.from_data_list, given, ["x"])
            if not same(_described(ours), _described(theirs)):
                return False
    return True


_CHECK = FirstUseCheck("batching graphs", _agrees_with_library)


def _check_library(guards: Guards) -> None:
    """Raises `Declined` if the code with which PyG batches graphs is patched, or is not as ours."""
    functions = [
        guards.attribute(Batch, "from_data_list"),
        guards.item(vars(sys.modules[Batch.__module__]), "collate"),
    ]
    keeps = guards.keeps_methods(Data, Data, "stores_as", *DATA_METHODS)
    if not (keeps and all(defining_module(f).startswith("torch_geometric.") for f in functions)):
        raise Declined("the code with which PyG batches graphs has been patched")
    _CHECK.require(None)


def _batch(
    graphs: Column, follow: Collection[str], exclude: Collection[str], target: _core.Target
) -> object:
    if isinstance(graphs, _StoredGraphs):
        return graphs.batch(follow, exclude, target)
    return batch_from_list(graphs, follow, exclude, target)


@stored_as("GraphCollater")
class GraphCollater(Replacement):
    """Stands in for PyG's ``Collater``."""

    library = "torch_geometric"

    @staticmethod
    def check_original(original: object, guards: Guards) -> None:
        keeps = guards.keeps_methods(Collater, Collater, "__call__")
        if not keeps or guards.attribute(original, "__class__") is not Collater:
            raise Declined("Collater.__call__ has been replaced")
        _check_library(guards)

    def _natively(self, samples: list[object] | BatchSkeleton, target: _core.Target) -> object:
        graphs = samples.columns.get(()) if isinstance(samples, BatchSkeleton) else None
        if type(graphs) is not _StoredGraphs:
            graphs = as_samples(samples)
            if not isinstance(graphs[0], BaseData):
                return Collater.__call__(self, graphs)  # which comes back here for the fields
        collater = state_of(self)["original"]
        follow, exclude = set(collater.follow_batch or ()), set(collater.exclude_keys or ())
        return _batch(graphs, follow, exclude, target)


class _Adapter(Adapter):
    library = "torch_geometric"
    _guards: Guards | None = None  # under which the library was last found unchanged

    def collate_natively(self, column: Column, target: _core.Target) -> object:
        try:
            if self._guards is None or not self._guards.hold():
                _check_library(guards := Guards())
                self._guards = guards
            return _batch(column, (), (), target)
        except Declined:
            return None

    def collate_in_library(self, column: Column) -> object:
        return Batch.from_data_list(list(column))


_ADAPTER = _Adapter()


class _GraphReader(Reader):
    """Reads an ``InMemoryDataset``.

    PyG caches each graph that it loads, and a later change to the store does not reach those. We
    make no graphs, so the cache gets them from the old store once we find that it has changed.
    """

    def __init__(self, dataset: InMemoryDataset) -> None:
        self._dataset, self._store = dataset, _Store(dataset)

    def __len__(self) -> int:
        held = pyg.rows_in_view(self._dataset)
        return self.current_store().length if held is None else len(held)

    def current_store(self) -> _Store:
        """Returns the store as it is now."""
        if not (store := self._store).guards.hold():
            store.fill_cache()
            store = self._store = _Store(self._dataset)
        return store

    def read(self, indices: Indices, request: BatchRequest | None) -> BatchSkeleton:
        dataset, store = self._dataset, self.current_store()
        if (held := pyg.rows_in_view(dataset)) is not None:
            indices = checked(index_tools.at(held, indices), store.length)
        graphs = _StoredGraphs(dataset, store, indices)
        return BatchSkeleton([IN_COLUMN], {(): graphs}, len(indices))

    def findings(self) -> list[Finding]:
        if obstacle := self.current_store().obstacle:
            return [Finding(False, f"its graphs are loaded one by one, because {obstacle}")]
        return [GATHERED]


def adapter_for(kind: type) -> Adapter | None:
    return _ADAPTER if issubclass(kind, BaseData) else None


def replacement_for(function: Callable[..., object]) -> Replacement | None:
    return GraphCollater(function) if type(function) is Collater else None


def reader_for(dataset: object, guards: Guards) -> Reader | None:
    if not isinstance(dataset, Dataset):
        return None
    methods = "__getitem__", "__getitems__", "get", "len", "indices", "__len__"
    keeps = guards.keeps_methods(type(dataset), InMemoryDataset, *methods)
    if not keeps or any(guards.item(vars(dataset), name) for name in methods):
        raise Declined("it loads graphs in its own way")
    if guards.attribute(dataset, "transform") is not None:
        raise Declined(
            "its transform runs for each graph",
            "If the transform draws no random numbers, make it the pre_transform.",
        )
    kind, slices, has_many = type(getattr(dataset, pyg.STORE)), dataset.slices, dataset.len() > 1
    guards.condition(  # The reader itself follows any other change to the store.
        lambda: (
            type(getattr(dataset, pyg.STORE)) is kind
            and (dataset.slices is slices or (dataset.len() > 1) is has_many)
        )
    )
    if not (guards.keeps_methods(kind, Data, *DATA_METHODS) and has_many):
        raise Declined(
            "its graphs are heterogeneous or batch in their own way, or there is only one"
        )
    return _GraphReader(dataset)
