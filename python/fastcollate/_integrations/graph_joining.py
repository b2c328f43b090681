"""Joins the attributes of PyG's graphs into a ``Batch``, as ``Batch.from_data_list`` does."""

import copy
import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch_geometric.data import Batch, Data

from .. import _core
from .._batch.columns import Column, Indices
from .._batch.layout import has_row_major_strides
from .._compat import graphs as pyg
from .._errors import Declined

SHIFTED_DTYPES = torch.int32, torch.int64
DATA_METHODS = "__inc__", "__cat_dim__", "num_nodes", "stores"


class GraphTensors(NamedTuple):
    """One attribute of every graph, not copied yet."""

    sources: _core.Sources
    order: list[int]  # which puts the sources' dimensions back
    dim: int | None  # to join along. None stacks
    sizes: Indices


class Joined(NamedTuple):
    """One attribute of the batch, and what ``to_data_list`` needs to take it apart."""

    value: object
    slices: object
    shifts: object


def join_tensors(
    tensors: GraphTensors, steps: Indices | None, target: _core.Target
) -> Joined | None:
    """Returns the joined attribute, or None if PyG has to join it.

    Each graph's values are shifted by the sum of the `steps` of the graphs before it.
    """
    sources, order, dim, sizes = tensors
    dtype = sources.dtype
    shifts = _core.segment_bounds(
        np.zeros(len(sizes) - 1, np.int64) if steps is None else steps[:-1], target
    )
    shifted = steps is not None and bool(steps[:-1].sum())
    if shifted and dtype not in SHIFTED_DTYPES:
        return None
    if dim is None:
        value = sources.stack_unless_ragged(target.with_channels_last(False), dtype)
    else:
        try:
            value = sources.concat(target, dtype, order, dim)
        except ValueError:  # the other dimensions differ
            return None
    if value is None:
        return None
    if shifted and steps is not None:
        _core.shift_segments(value, dim or 0, sizes, steps)
    return Joined(value, _core.segment_bounds(sizes, target), shifts)


def counts_nodes(keys: Collection[str]) -> str | None:
    """Returns the attribute whose size PyG takes as the number of nodes."""
    named = (key for key in keys if key in pyg.NODE_KEYS)
    return next(named, None) or next((key for key in keys if "node" in key), None)


def is_index_key(key: str) -> bool:
    return "index" in key or key == "face"


def _batches_like_data(kind: type) -> bool:
    return all(getattr(kind, name) is getattr(Data, name) for name in DATA_METHODS)


@functools.cache
def _blank_batch() -> Batch:
    """Returns a ``Batch`` to copy. Making one defines a class, which outlasts a small batch."""
    return pyg.new_batch(Batch, Data)


def assemble_batch(
    kind: type,
    attributes: Mapping[str, Joined | list[int]],
    nodes: Indices | None,
    count: int,
    follow: Collection[str],
    target: _core.Target,
) -> Any:
    """Returns the ``Batch``. A list among the attributes is each graph's ``num_nodes``."""
    batch = copy.copy(_blank_batch()) if kind is Data else pyg.new_batch(Batch, kind)
    store, slices, shifts = batch.stores[0], {}, {}
    (entries,) = pyg.attributes_of([batch])  # The store's own way to set one takes far longer.

    def assignment(sizes: Indices) -> tuple[torch.Tensor, torch.Tensor]:
        return _core.segment_numbers(sizes, target), _core.segment_bounds(sizes, target)

    for key, joined in attributes.items():
        if isinstance(joined, list):
            pyg.set_node_counts(store, joined)
            continue
        entries[key], slices[key], shifts[key] = joined
        if key in follow:
            bounds = joined.slices
            entries[f"{key}_batch"], entries[f"{key}_ptr"] = (
                assignment(bounds.diff().numpy())
                if isinstance(bounds, torch.Tensor) and bounds.ndim == 1
                else pyg.batch_and_ptr(bounds)
            )
    if nodes is not None:
        entries["batch"], entries["ptr"] = assignment(nodes)
    pyg.set_layout(store, count, slices, shifts)
    return batch


def may_be_channels_last(tensor: torch.Tensor) -> bool:
    """Returns whether PyG's join, which may add a dimension first, could keep that format."""
    return tensor.ndim > 2 and not (
        tensor.layout == torch.strided and has_row_major_strides(tensor)
    )


def _listed_tensors(graph: Data, key: str, values: list[Any]) -> GraphTensors | None:
    first = values[0]
    if set(map(type, values)) != {torch.Tensor} or may_be_channels_last(first):
        return None
    if (sources := _core.read_sources(tuple(values))) is None:
        return None
    dim, rank = graph.__cat_dim__(key, first, graph.stores[0]), first.ndim
    if dim is None or (rank == 0 and dim in (0, -1)):
        return GraphTensors(sources, [], None, np.ones(len(values), np.int64))
    if type(dim) is not int or not -rank <= dim < rank:
        return None
    return GraphTensors(sources, list(range(rank)), dim % rank, sources.lengths(dim % rank))


def batch_from_list(
    graphs: Column, follow: Collection[str], exclude: Collection[str], target: _core.Target
) -> object:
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
            None if "num_nodes" in keys or not plain else tensors.get(counts_nodes(keys) or "")
        )
        if counted is not None and counted.dim is not None:
            nodes = counted.sizes
        else:
            nodes = np.array([int(graph.stores[0].num_nodes or 0) for graph in graphs], np.int64)

    attributes: dict[str, Joined | list[int]] = {}
    for key, values in columns.items():
        if key in exclude or key == "ptr":
            continue
        if key == "num_nodes":
            attributes[key] = values
            continue
        joined = None
        if (found := tensors[key]) is not None:
            if plain and "batch" not in key and not is_index_key(key):
                joined = join_tensors(found, None, target)
            elif plain and "batch" not in key and nodes is not None and nodes.all():
                joined = join_tensors(found, nodes, target)
            elif (steps := _own_steps(graphs, key, values, found)) is not None:
                joined = join_tensors(found, steps, target)
        attributes[key] = joined or Joined(*pyg.collate_attribute(key, values, list(graphs)))
    return assemble_batch(kind, attributes, nodes, len(graphs), follow, target)


def _own_steps(graphs: Column, key: str, values: list[Any], found: GraphTensors) -> Indices | None:
    """Returns what each graph's ``__inc__`` gives, or None unless those are integers."""
    if found.dim is None:
        values = [value.unsqueeze(0) for value in values]
    pairs = zip(graphs, values, strict=True)
    steps = [graph.__inc__(key, value, graph.stores[0]) for graph, value in pairs]
    return np.array(steps, np.int64) if set(map(type, steps)) == {int} else None
