"""The private state of torch's ``DataLoader``, and helpers of its iterators."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from . import attribute, private, require

STATUS_CHECK_SECONDS = 5.0  # as torch: between looks at whether the other side still lives

_NO_DATA = Dataset[Any]()

ExceptionWrapper = private("torch._utils:ExceptionWrapper", "loading in other processes")
pin_batch = private("torch.utils.data._utils.pin_memory:pin_memory", "pin_memory=True")
_DatasetKind = private("torch.utils.data:_DatasetKind", "fastcollate.DataLoader")
# Lightning looks for this class, so as to leave iterators out of its pickles.
BaseIterator: Any = (
    private("torch.utils.data.dataloader:_BaseDataLoaderIter", "Lightning") or object
)


def index_sampler(loader: DataLoader[Any]) -> Iterable[Any]:
    """What gives the indices for each fetch."""
    sampler: Iterable[Any] = attribute(loader, "_index_sampler", "fastcollate.DataLoader")
    return sampler


def reported_length(loader: DataLoader[Any]) -> int | None:
    """The length that an iterable dataset gave when the loader was last asked for its own."""
    return getattr(loader, "_IterableDataset_len_called", None)


def fetcher_of(iterator: object) -> Any:
    """That of torch's iterator without workers."""
    return attribute(iterator, "_dataset_fetcher", "loading a stream")


def batch_loader_of(iterator: object) -> Callable[[], Any]:
    """Returns the ``next`` of torch's iterator without workers, less its call to the profiler."""
    load: Callable[[], Any] = attribute(iterator, "_next_data", "fastcollate.DataLoader")
    return load


def stock_loader(
    dataset: object, indices: Iterable[Any], batched: bool, context: object = None, **arguments: Any
) -> DataLoader[Any]:
    """Torch's loader for arguments that have been checked, over a dataset that is ready for it.

    Its constructor would wrap a DataPipe again, warn again, and refuse an iterable's sampler.
    """
    require(_DatasetKind)
    loader: DataLoader[Any] = DataLoader(_NO_DATA)
    vars(loader).update(
        arguments,
        dataset=dataset,
        sampler=indices,
        batch_sampler=indices if batched else None,
        _dataset_kind=(
            _DatasetKind.Iterable if isinstance(dataset, IterableDataset) else _DatasetKind.Map
        ),
    )
    loader.multiprocessing_context = context
    return loader
