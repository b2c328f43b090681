"""The private names of PyTorch Geometric. Imported only once that has been."""

import operator
from collections.abc import Sequence
from typing import Any

from . import private

_FEATURE = "batching graphs natively"
NODE_KEYS = private("torch_geometric.data.storage:N_KEYS", _FEATURE)
batch_and_ptr = private("torch_geometric.data.collate:_batch_and_ptr", _FEATURE)
_collate = private("torch_geometric.data.collate:_collate", _FEATURE)
_LAYOUT = "_num_graphs", "_slice_dict", "_inc_dict"

store_of = operator.attrgetter("_data")  # an InMemoryDataset's graphs, as one


def new_batch(batch_class: Any, graph_class: type) -> Any:
    return batch_class(_base_cls=graph_class)


def attributes_of(graphs: Sequence[Any]) -> list[dict[str, Any]]:
    """The dict inside each. ``to_dict`` copies it."""
    return list(map(operator.attrgetter("_store._mapping"), graphs))


def stored_attributes(dataset: Any) -> tuple[dict[str, Any], list[Any] | None]:
    """An InMemoryDataset's, and each graph's ``num_nodes`` if they were given."""
    store = dataset._data._store
    return store._mapping, vars(store).get("_num_nodes")


def cached_graphs(dataset: Any) -> Sequence[Any] | None:
    """Returns the list in which an InMemoryDataset looks for a graph before it reads its store.

    It has None for a graph that was never loaded. Users replace and edit its entries.
    """
    cache: Sequence[Any] | None = getattr(dataset, "_data_list", None)
    return cache


def collate_attribute(key: str, values: list[Any], graphs: list[Any]) -> tuple[Any, Any, Any]:
    """The batch's value, its slices and its increments."""
    value, slices, shifts = _collate(key, values, graphs, [g.stores[0] for g in graphs], True)
    return value, slices, shifts


def set_node_counts(store: Any, counts: list[int]) -> None:
    store._num_nodes, store.num_nodes = counts, sum(counts)


def set_layout(store: Any, count: int, slices: object, shifts: object) -> None:
    vars(store).update(zip(_LAYOUT, (count, slices, shifts), strict=True))


def layout_of(store: Any) -> list[Any]:
    """All that a batch's store has besides its attributes."""
    return sorted(item for item in vars(store).items() if item[0] not in ("_parent", "_mapping"))
