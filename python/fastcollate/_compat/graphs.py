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

STORE = "_data"  # the attribute that has an InMemoryDataset's graphs, joined into one
NODE_COUNTS = "_num_nodes"  # the attribute of that graph's storage with each one's ``num_nodes``
rows_in_view = operator.attrgetter("_indices")  # of a sliced or shuffled dataset, or else None
storage_of = operator.attrgetter("_data._store")


def new_batch(batch_class: Any, graph_class: type) -> Any:
    return batch_class(_base_cls=graph_class)


def attributes_of(graphs: Sequence[object]) -> list[dict[str, Any]]:
    """Returns the dict inside each graph, which ``to_dict`` would copy."""
    return list(map(operator.attrgetter("_store._mapping"), graphs))


def stored_attributes(dataset: object) -> tuple[dict[str, Any], list[object] | None]:
    """Returns an InMemoryDataset's attributes, and each graph's ``num_nodes`` if it was given."""
    store = storage_of(dataset)
    return store._mapping, vars(store).get(NODE_COUNTS)


def graph_cache(dataset: object, length: int) -> list[object]:
    """Returns the list in which an InMemoryDataset looks for a graph before it reads its store.

    It has None for a graph that was never loaded. Users replace and edit its entries. If there is
    no list yet, this makes it, as loading a graph does.
    """
    cache: list[object] | None = vars(dataset).get("_data_list")
    if cache is None:
        cache = vars(dataset)["_data_list"] = [None] * length
    return cache


def read_private_names(dataset: object, batch_class: type) -> None:
    """Raises if this version of PyG lacks an attribute or an argument that this module uses."""
    stored_attributes(dataset)
    rows_in_view(dataset)
    new_batch(batch_class, type(getattr(dataset, STORE)))


def collate_attribute(key: str, values: object, graphs: list[Any]) -> tuple[object, ...]:
    """Returns the batch's value, its slices and its increments."""
    value, slices, shifts = _collate(key, values, graphs, [g.stores[0] for g in graphs], True)
    return value, slices, shifts


def set_node_counts(store: Any, counts: list[int]) -> None:
    store._num_nodes, store.num_nodes = counts, sum(counts)


def set_layout(store: Any, count: int, slices: object, shifts: object) -> None:
    vars(store).update(zip(_LAYOUT, (count, slices, shifts), strict=True))


def layout_of(store: Any) -> list[object]:
    """Returns all that a batch's store has besides its attributes."""
    return sorted(item for item in vars(store).items() if item[0] not in ("_parent", "_mapping"))
