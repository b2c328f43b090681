"""The private state of torch's ``DataLoader``, and helpers of its iterators."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from . import attribute, private, require

STATUS_CHECK_SECONDS = 5.0  # as torch: between looks at whether the other side still lives

_NO_DATA = Dataset[object]()

ExceptionWrapper = private("torch._utils:ExceptionWrapper", "loading in other processes")
pin_batch = private("torch.utils.data._utils.pin_memory:pin_memory", "pin_memory=True")
_DatasetKind = private("torch.utils.data:_DatasetKind", "fastcollate.DataLoader")
# Lightning looks for this class, so as to leave iterators out of its pickles.
BaseIterator: Any = (
    private("torch.utils.data.dataloader:_BaseDataLoaderIter", "Lightning") or object
)


def index_sampler(loader: DataLoader[object]) -> Iterable[object]:
    """Returns the sampler or batch sampler that gives the indices for each fetch."""
    sampler: Iterable[object] = attribute(loader, "_index_sampler", "fastcollate.DataLoader")
    return sampler


def reported_length(loader: DataLoader[object]) -> int | None:
    """Returns the length that an iterable dataset gave when ``len(loader)`` was last called."""
    return getattr(loader, "_IterableDataset_len_called", None)


def fetcher_of(iterator: object) -> Any:
    """Returns the fetcher of torch's iterator without workers."""
    return attribute(iterator, "_dataset_fetcher", "loading a stream")


def batch_loader_of(iterator: object) -> Callable[[], object]:
    """Returns the ``next`` of torch's iterator without workers, less its call to the profiler."""
    load: Callable[[], object] = attribute(iterator, "_next_data", "fastcollate.DataLoader")
    return load


def stock_loader(
    dataset: object,
    indices: Iterable[object],
    batched: bool,
    context: object = None,
    **arguments: object,
) -> DataLoader[object]:
    """Returns torch's loader for checked arguments and a prepared dataset, without its checks.

    Its constructor would wrap a DataPipe again, warn again, and refuse an iterable's sampler.
    """
    require(_DatasetKind)
    loader: DataLoader[object] = DataLoader(_NO_DATA)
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
