"""`BatchDataset`."""

import copy
import functools
from typing import Any, SupportsIndex

from torch.utils.data import IterableDataset, TensorDataset

from .._batch.row_threads import RowThreadPool
from .._collate.field import type_name
from .._collate.request import BatchRequest
from .._errors import ArgumentTypeError, Declined, threads_argument
from .._readers.indices import SampledIndices
from .._readers.leaves import LeafReaders
from .._readers.protocol import Batch
from .._readers.resolver import MAY_WRAP, unwrap_subsets
from .._readers.samples import SampleReader, load, load_together, loads_whole_batches
from .base import InPlaceDataset

_MAY_HAVE_READERS = *MAY_WRAP, TensorDataset


class BatchDataset(InPlaceDataset):
    """Wraps a map-style dataset, and copies each large sample into the batch as it is loaded.

    A field is copied early if the batch's first samples agree on its shape and dtype, and if that
    pays: its rows are made anew, take 64 KiB or more each and 8 MiB in all, and no rule converts
    them. The other fields are left to the collate function. That must be one of ours: any other
    gets the samples just as the wrapped dataset gives them.

    Attributes other than ``dataset`` and ``threads`` are those of the wrapped dataset, and so are
    ``state_dict`` and ``load_state_dict``.

    Args:
        dataset: Any map-style dataset. A ``TensorDataset``, also inside a ``Subset`` or a
            ``ConcatDataset``, is read as an `ArrayDataset` is. A dataset with its own
            ``__getitems__`` is asked once for the batch, so wrapping it gains nothing.
        threads: How many threads load the rows of one batch. With more than one, the dataset must
            be thread-safe, and which sample gets which draw from a global random generator varies
            from run to run. Under a torch function or dispatch mode, one thread loads.
    """

    dataset: Any
    _crew: RowThreadPool

    def __init__(self, dataset: Any, *, threads: SupportsIndex = 1) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise ArgumentTypeError(
                f"expected a map-style dataset, got {type_name(dataset)}. "
                "For an iterable one, use collate_fn=fastcollate.stack alone."
            )
        vars(self)["_crew"] = RowThreadPool(threads_argument(threads))  # as stored pickles name it
        self._wrap(dataset)

    def _wrap(self, dataset: object) -> None:
        vars(self)["dataset"] = dataset
        for name in ("_early_copy", "_readers"):
            vars(self).pop(name, None)
        # From Python 3.12, a check against a protocol, such as torchdata's, skips __getattr__.
        for name in ("state_dict", "load_state_dict"):
            vars(self).pop(name, None)
            if hasattr(dataset, name) and not hasattr(type(self), name):
                vars(self)[name] = getattr(dataset, name)

    def _wrapped(self) -> tuple[object, RowThreadPool]:
        return self.dataset, self._crew

    @functools.cached_property
    def _readers(self) -> LeafReaders:
        return LeafReaders(self.dataset)

    def _read(self, indices: Any, request: BatchRequest | None) -> Batch:
        dataset, threads = self.dataset, self._crew
        if not len(indices):
            return []
        if request and isinstance(dataset, _MAY_HAVE_READERS):
            try:
                return self._readers.read(indices, request)
            except Declined:
                pass  # Loading the samples one by one is this class's usual way.
        if type(indices) is SampledIndices:
            indices = indices.tolist()
        if isinstance(dataset, MAY_WRAP):
            dataset, indices, threads = unwrap_subsets(dataset, indices, threads)
        if loads_whole_batches(dataset):
            # They then all exist, so copying them here would gain nothing over the collate's copy.
            return load_together(dataset, indices)  # type: ignore[no-any-return]
        return SampleReader(dataset, threads, self._early_copy).read(indices, request)

    @property
    def threads(self) -> int:
        return self._crew.threads

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "dataset" not in vars(self):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __setattr__(self, name: str, value: object) -> None:
        ours = name in vars(self) or hasattr(type(self), name)
        if name == "dataset":
            self._wrap(value)
        elif not ours and hasattr(self, name):
            setattr(self.dataset, name, value)
        else:
            super().__setattr__(name, value)

    def __copy__(self) -> "BatchDataset":
        """Copies the wrapped dataset too, so that setting an attribute changes only one of them."""
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        duplicate._wrap(copy.copy(self.dataset))
        return duplicate

    def __len__(self) -> int:
        return len(self.dataset)

    def _sample(self, index: object) -> object:
        return load(self.dataset, index)
