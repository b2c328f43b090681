"""PyG's ``Batch``, from a list of ``Data`` or straight from an ``InMemoryDataset``'s store."""

import copy
import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch_geometric.data import Batch, Data, Dataset, InMemoryDataset
from torch_geometric.data.data import BaseData
from torch_geometric.loader.dataloader import Collater

from .. import _core
from .._batch.columns import Column, Indices, NativeColumn
from .._batch.comparing import same
from .._batch.layout import has_row_major_strides
from .._batch.picked import lengths_of
from .._batch.skeleton import IN_COLUMN, BatchSkeleton
from .._collate.adapters import Adapter
from .._collate.replacement import Replacement, as_samples
from .._collate.stand_in import state_of
from .._compat import graphs as pyg
from .._compat import modes
from .._errors import Declined
from .._guards import Guards
from .._memory import fallbacks
from .._pickling import stored_as
from .._readers import indices as index_tools
from .._readers.columns import ColumnReader
from .._readers.protocol import Reader
from .._readers.resolver import checked

_SHIFTED_DTYPES = torch.int32, torch.int64
_BLANK = Data()


class _Tensors(NamedTuple):
    """One attribute of every graph, not copied yet."""

    sources: _core.Sources
    order: list[int]  # which puts the sources' dimensions back
    dim: int | None  # to join along. None stacks
    sizes: Indices

    def joined(self, target: _core.Target) -> torch.Tensor | None:
        sources, dtype = self.sources, self.sources.dtype
        if self.dim is None:
            return sources.stack_unless_ragged(target, dtype)
        try:
            return sources.concat(target, dtype, self.order, self.dim)
        except ValueError:  # the other dimensions differ
            return None


class _Joined(NamedTuple):
    """One attribute of the batch, and what ``to_data_list`` needs to take it apart."""

    value: Any
    slices: Any
    shifts: Any


def _bounds(sizes: Indices) -> Indices:
    bounds = np.zeros(len(sizes) + 1, np.int64)
    sizes.cumsum(out=bounds[1:])
    return bounds


def _join(tensors: _Tensors, steps: Indices | None, target: _core.Target) -> _Joined | None:
    """Each graph's values are shifted by the sum of the `steps` of the graphs before it."""
    shifts = np.zeros(len(tensors.sizes), np.int64) if steps is None else _bounds(steps[:-1])
    shifted = steps is not None and bool(shifts[-1])
    if shifted and tensors.sources.dtype not in _SHIFTED_DTYPES:
        return None
    if (value := tensors.joined(target)) is None:
        return None
    if shifted:
        array = value.numpy().swapaxes(tensors.dim or 0, -1)
        array += shifts.astype(array.dtype, copy=False).repeat(tensors.sizes)
        _core.allow_growth(value)  # which the NumPy view has forbidden
    place = _core.copy_array
    return _Joined(value, place(_bounds(tensors.sizes), target), place(shifts, target))


def _counts_nodes(keys: Collection[str]) -> str | None:
    """The attribute whose size PyG takes as the number of nodes."""
    named = (key for key in keys if key in pyg.NODE_KEYS)
    return next(named, None) or next((key for key in keys if "node" in key), None)


def _is_index(key: str) -> bool:
    return "index" in key or key == "face"


def _batches_like_data(kind: Any) -> bool:
    methods = "__inc__", "__cat_dim__", "num_nodes", "stores"
    return all(getattr(kind, name) is getattr(Data, name) for name in methods)


@functools.cache
def _blank_batch() -> Any:
    """Making one defines a class each time, which takes as long as the rest of a small batch."""
    return pyg.new_batch(Batch, Data)


def _assemble(
    kind: type,
    attributes: Mapping[str, _Joined | list[int]],
    nodes: Indices | None,
    count: int,
    follow: Collection[str],
    target: _core.Target,
) -> Any:
    """A list among the attributes is each graph's ``num_nodes``."""
    batch = copy.copy(_blank_batch()) if kind is Data else pyg.new_batch(Batch, kind)
    store, slices, shifts = batch.stores[0], {}, {}

    def assignment(sizes: Indices) -> tuple[torch.Tensor, torch.Tensor]:
        owners = np.arange(count, dtype=np.int64).repeat(sizes)
        return _core.copy_array(owners, target), _core.copy_array(_bounds(sizes), target)

    for key, joined in attributes.items():
        if isinstance(joined, list):
            pyg.set_node_counts(store, joined)
            continue
        store[key], slices[key], shifts[key] = joined
        if key in follow:
            flat = isinstance(joined.slices, torch.Tensor) and joined.slices.ndim == 1
            store[f"{key}_batch"], store[f"{key}_ptr"] = (
                assignment(np.diff(joined.slices.numpy()))
                if flat
                else pyg.batch_and_ptr(joined.slices)
            )
    if nodes is not None:
        store["batch"], store["ptr"] = assignment(nodes)
    pyg.set_layout(store, count, slices, shifts)
    return batch


def _may_be_channels_last(tensor: torch.Tensor) -> bool:
    """Returns whether PyG's join, which may add a dimension first, could keep that format."""
    return tensor.ndim > 2 and not (
        tensor.layout == torch.strided and has_row_major_strides(tensor)
    )


def _listed_tensors(graph: Any, key: str, values: list[Any]) -> _Tensors | None:
    first = values[0]
    if set(map(type, values)) != {torch.Tensor} or _may_be_channels_last(first):
        return None
    if (sources := _core.read_sources(tuple(values))) is None:
        return None
    dim, rank = graph.__cat_dim__(key, first, graph.stores[0]), first.ndim
    if dim is None or (rank == 0 and dim in (0, -1)):
        return _Tensors(sources, [], None, np.ones(len(values), np.int64))
    if type(dim) is not int or not -rank <= dim < rank:
        return None
    return _Tensors(sources, list(range(rank)), dim % rank, lengths_of(sources, dim))


def _from_list(
    graphs: Column, follow: Collection[str], exclude: Collection[str], target: _core.Target
) -> Any:
    first, kind = graphs[0], type(graphs[0])
    if not isinstance(first, Data) or isinstance(first, Batch) or kind.stores is not Data.stores:
        raise Declined(kind.__name__)
    if set(map(type, graphs)) != {kind} or kind.stores_as is not Data.stores_as:
        raise Declined("graphs of several classes")
    records = pyg.attributes_of(graphs)
    keys = list(records[0])
    if any(list(record) != keys for record in records):
        raise Declined("graphs with different attributes")
    columns = {key: [record[key] for record in records] for key in keys}
    if any(
        isinstance(values[0], torch.Tensor) and not values[0].is_cpu for values in columns.values()
    ):
        raise Declined("not on the CPU")
    tensors = {key: _listed_tensors(first, key, values) for key, values in columns.items()}

    plain, nodes = _batches_like_data(kind), None
    if first.stores[0].can_infer_num_nodes:
        counted = (
            None if "num_nodes" in keys or not plain else tensors.get(_counts_nodes(keys) or "")
        )
        if counted is not None and counted.dim is not None:
            nodes = counted.sizes
        else:
            nodes = np.array([int(graph.stores[0].num_nodes or 0) for graph in graphs], np.int64)

    attributes: dict[str, _Joined | list[int]] = {}
    for key, values in columns.items():
        if key in exclude or key == "ptr":
            continue
        if key == "num_nodes":
            attributes[key] = values
            continue
        joined = None
        if (found := tensors[key]) is not None:
            if plain and "batch" not in key and not _is_index(key):
                joined = _join(found, None, target)
            elif plain and "batch" not in key and nodes is not None and nodes.all():
                joined = _join(found, nodes, target)
            elif (steps := _own_steps(graphs, key, values, found)) is not None:
                joined = _join(found, steps, target)
        attributes[key] = joined or _Joined(*pyg.collate_attribute(key, values, list(graphs)))
    return _assemble(kind, attributes, nodes, len(graphs), follow, target)


def _own_steps(graphs: Column, key: str, values: list[Any], found: _Tensors) -> Indices | None:
    """By each graph's ``__inc__``. None unless that gives an integer."""
    if found.dim is None:
        values = [value.unsqueeze(0) for value in values]
    pairs = zip(graphs, values, strict=True)
    steps = [graph.__inc__(key, value, graph.stores[0]) for graph, value in pairs]
    return np.array(steps, np.int64) if set(map(type, steps)) == {int} else None


def _is_view(value: object, stored: object, bounds: Any, row: int, dim: int) -> bool:
    """Returns whether the value is that graph's part of the stored tensor, and not a copy."""
    if type(value) is not torch.Tensor or type(stored) is not torch.Tensor:
        return False
    if not _core.layout_of(value) or not _core.layout_of(stored) or value.dtype != stored.dtype:
        return False
    start, end = bounds[row : row + 2].tolist()
    return value.is_set_to(stored.narrow(dim, start, end - start))


class _StoredGraphs(NativeColumn):
    """Graphs that lie end to end in an ``InMemoryDataset``, at `rows` of its store."""

    def __init__(self, dataset: Any, rows: Indices) -> None:
        self._dataset, self._rows = dataset, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: Any) -> Any:
        return self._dataset.get(int(self._rows[row]))

    def __iter__(self) -> Iterator[Any]:
        return map(self._dataset.get, self._rows.tolist())

    def specimen(self) -> Any:
        return _BLANK

    def sources(self) -> None:
        return None

    def stacked(self, target: _core.Target) -> Any:
        try:
            return _batch(self, (), (), target)
        except Declined:
            return None

    def cached(self) -> list[Any]:
        """Returns each row's entry in the dataset's cache of graphs, or nothing without a cache."""
        cache = pyg.cached_graphs(self._dataset)
        return [] if cache is None else [cache[row] for row in self._rows.tolist()]

    def are_as_stored(self, cached: list[Any]) -> bool:
        """Returns whether the graphs among those entries are still mere views of the store."""
        pairs = zip(self._rows.tolist(), cached, strict=True)
        return all(graph is None or self._is_as_stored(graph, row) for row, graph in pairs)

    def _is_as_stored(self, graph: Any, row: int) -> bool:
        if type(graph) is not type(pyg.store_of(self._dataset)):
            return False
        (record, counts), slices = pyg.stored_attributes(self._dataset), self._dataset.slices
        expected = {key: record[key] for key in slices if key in record}
        if counts is not None:
            expected["num_nodes"] = counts
        (attributes,) = pyg.attributes_of([graph])
        return list(attributes) == list(expected) and all(
            attributes[key] is stored[row]
            if type(stored) is list
            else _is_view(attributes[key], stored, slices[key], row, -1 if _is_index(key) else 0)
            for key, stored in expected.items()
        )

    def _tensors(self, key: str, stored: Any, slices: Any) -> _Tensors | None:
        if type(stored) is not torch.Tensor or type(slices) is not torch.Tensor or "batch" in key:
            return None
        rank, bounds = stored.ndim, slices.numpy()
        if rank == 0 or bounds.ndim != 1 or _may_be_channels_last(stored):
            return None
        dim = rank - 1 if _is_index(key) else 0
        storage = _core.read_storage((stored.transpose(0, dim) if dim else stored,))
        if storage is None:
            return None
        starts = bounds[self._rows]
        sizes = bounds[1:][self._rows] - starts
        order = list(range(rank))
        order[0], order[dim] = dim, 0
        return _Tensors(storage.runs(None, starts, sizes, 1), order, dim, sizes)

    def batch(self, follow: Collection[str], exclude: Collection[str], target: _core.Target) -> Any:
        """None if an attribute needs the graphs themselves."""
        record, counts = pyg.stored_attributes(self._dataset)
        slices, count = self._dataset.slices, len(self)
        found: dict[str, _Tensors | list[Any]] = {}
        for key in slices:
            if (stored := record.get(key)) is None:
                continue
            if type(stored) is list:
                found[key] = texts = [stored[row] for row in self._rows.tolist()]
                if set(map(type, texts)) != {str}:
                    return None
            elif tensors := self._tensors(key, stored, slices[key]):
                found[key] = tensors
            else:
                return None
        listed = None if counts is None else [counts[row] for row in self._rows.tolist()]
        if listed is not None and set(map(type, listed)) == {int}:
            nodes = np.array(listed, np.int64)
        elif listed is None and isinstance(
            counted := found.get(_counts_nodes(found) or ""), _Tensors
        ):
            nodes = counted.sizes
        else:
            return None
        if listed is None and found.keys().isdisjoint(("x", "pos", "edge_index")):
            return None  # PyG may then add no `batch`

        attributes: dict[str, _Joined | list[int]] = {}
        for key, values in found.items():
            if key in exclude or key == "ptr":
                continue
            if isinstance(values, list):
                each = _core.copy_array(np.arange(count + 1, dtype=np.int64), target)
                attributes[key] = _Joined(values, each, None)
            elif joined := _join(values, nodes if _is_index(key) else None, target):
                attributes[key] = joined
            else:
                return None
        if listed is not None and "num_nodes" not in exclude:
            attributes["num_nodes"] = listed
        return _assemble(
            type(pyg.store_of(self._dataset)), attributes, nodes, count, follow, target
        )


def _described(batch: Any) -> list[Any]:
    return [type(batch), batch.to_dict(), *pyg.layout_of(batch.stores[0])]


@functools.cache
def _agrees_with_library() -> bool:
    def graph(nodes: int, **more: Any) -> Any:
        edges = torch.arange(2 * nodes).view(2, -1) % nodes
        faces, planes = edges[[0, 1, 0]].int(), torch.ones(2, nodes, dtype=torch.float16).T
        more |= {"face": faces, "pos": planes, "mask": torch.ones(nodes, dtype=torch.bool)}
        return Data(torch.ones(nodes, 2), edges, y=torch.tensor(nodes), name="g", **more)

    target = _core.Target(1)
    try:
        with modes.unwatched():
            for graphs in ([graph(2), graph(3)], [graph(n, num_nodes=n + 1) for n in (2, 3)]):
                dataset = InMemoryDataset()
                dataset.data, dataset.slices = InMemoryDataset.collate(graphs)
                stored = _StoredGraphs(dataset, np.array([1, 0]))
                for ours, given in (
                    (_from_list(graphs, ["x"], [], target), graphs),
                    (stored.batch(["x"], [], target), list(stored)),
                ):
                    if not same(_described(ours), _described(Batch.from_data_list(given, ["x"]))):
                        return False
    except Exception:
        return False
    return True


def _batch(graphs: Column, follow: Any, exclude: Any, target: _core.Target) -> Any:
    follow, exclude = set(follow or ()), set(exclude or ())
    if not _agrees_with_library():
        raise Declined("this version batches differently")
    if isinstance(graphs, _StoredGraphs):
        cached = graphs.cached()
        if cached and all(graph is not None for graph in cached):
            return _from_list(cached, follow, exclude, target)  # quicker than to check each
        if cached and not graphs.are_as_stored(cached):
            cause = "the dataset's cache has other graphs than its store"
        elif (batch := graphs.batch(follow, exclude, target)) is not None:
            return batch
        else:
            cause = "an attribute is not a tensor or a string"
        fallbacks.count("graphs loaded one by one", cause)
        graphs = list(graphs)
    return _from_list(graphs, follow, exclude, target)


@stored_as("GraphCollater")
class GraphCollater(Replacement):
    library = "torch_geometric"

    def _natively(self, samples: list[Any] | BatchSkeleton, target: _core.Target) -> Any:
        graphs = samples.columns.get(()) if isinstance(samples, BatchSkeleton) else None
        if not isinstance(graphs, _StoredGraphs):
            graphs = as_samples(samples)
            if not isinstance(graphs[0], BaseData):
                return Collater.__call__(self, graphs)  # which comes back here for the fields
        collater = state_of(self)["original"]
        return _batch(graphs, collater.follow_batch, collater.exclude_keys, target)


class _Adapter(Adapter):
    library = "torch_geometric"

    def collate_natively(self, column: Column, target: _core.Target) -> Any:
        try:
            return _batch(column, (), (), target)
        except Declined:
            return None

    def collate_in_library(self, column: Column) -> Any:
        return Batch.from_data_list(list(column))


def adapter_for(kind: type) -> Adapter | None:
    return _Adapter() if issubclass(kind, BaseData) else None


def replacement_for(function: object) -> Replacement | None:
    return GraphCollater(function) if type(function) is Collater else None  # type: ignore[arg-type]


def reader_for(dataset: Any, guards: Guards) -> Reader | None:
    if not isinstance(dataset, Dataset):
        return None
    methods = "__getitem__", "__getitems__", "get", "len", "indices"
    if not guards.keeps_methods(type(dataset), InMemoryDataset, *methods):
        raise Declined("it loads graphs in its own way")
    if guards.attribute(dataset, "transform") is not None:
        raise Declined(
            "its transform runs for each graph",
            "If the transform draws no random numbers, make it the pre_transform.",
        )
    store = pyg.store_of(dataset)
    guards.condition(lambda: pyg.store_of(dataset) is store)
    guards.attribute(dataset, "slices")
    if not (isinstance(store, Data) and _batches_like_data(type(store)) and dataset.len() > 1):
        raise Declined(
            "its graphs are heterogeneous or batch in their own way, or there is only one"
        )

    def select(indices: Indices) -> BatchSkeleton:
        held = dataset.indices()
        if not isinstance(held, range) or held != range(len(held)):
            indices = checked(index_tools.at(held, indices), dataset.len())
        return BatchSkeleton([IN_COLUMN], {(): _StoredGraphs(dataset, indices)}, len(indices))

    return ColumnReader(dataset, select)
