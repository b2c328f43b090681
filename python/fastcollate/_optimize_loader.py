"""`optimize`."""

import functools
import warnings
from collections.abc import ValuesView
from typing import Any, NamedTuple, Protocol, TypeVar, overload

from torch.utils import data as torch_data
from torch.utils.data import Dataset, IterableDataset

from ._collate.field import type_name
from ._dataloader import DataLoader
from ._errors import ArgumentTypeError, integer_argument
from ._loader.config import PASSED_ON
from ._memory import stores
from ._optimize.plan import Plan
from ._tuning.checking import check_batches

_Sample = TypeVar("_Sample")
_Size = float | str | None
_CHECKED_BATCH_SIZE = 8  # for a dataset, which has none
_HARMLESS = ("__init__", "__repr__", "__str__", "__class_getitem__", "__annotate_func__")


class _Indexable(Protocol):
    def __getitem__(self, index: Any, /) -> object: ...


_Dataset = TypeVar("_Dataset", bound=_Indexable)


@overload
def optimize(
    loader: torch_data.DataLoader[_Sample],
    *,
    explain: bool = False,
    cache: _Size = None,
    check: int = 0,
) -> DataLoader[_Sample]: ...


@overload
def optimize(
    loader: _Dataset, *, explain: bool = False, cache: _Size = None, check: int = 0
) -> _Dataset: ...


def optimize(
    loader: object, *, explain: bool = False, cache: _Size = None, check: int = 0
) -> object:
    """Returns a faster loader or dataset, with the same batches and random draws.

    For a loader, the result has the same arguments and sampler. A dataset or collate function that
    it knows is replaced by a native one. In any other collate function, the large copies become
    native. The gain lies in the result's ``dataset`` and ``collate_fn``, so it survives a framework
    that builds its own loader from those.

    For a dataset, the result is one to give to code that builds its own loader. Its attributes and
    methods are the original's.

    It draws no random number, and leaves its argument as it is. Only `check` loads batches.

    Args:
        loader: Torch's loader, ours, or a dataset.
        explain: Print the plan: for each part, what runs natively, what does not, and the one
            change that would gain most.
        cache: The most memory for decoded images, in bytes or as in ``"8GB"``. Later epochs then
            need no decoder. It is shared by the workers, and each call has its own.
        check: Load so many first batches both ways now, in child processes, and raise a
            `CollateError` at a difference. A dataset is checked in batches of 8.

    Returns:
        For a loader, a `fastcollate.DataLoader`. But if its class has methods of its own, such as
            ``__iter__``, then the loader itself, which gains no ``state_dict``. For a dataset, a
            proxy of it, or the dataset itself if it is a stream or has nothing to gain.
    """
    nbytes = None if cache is None else stores.size_argument("cache", cache)
    options = _Options(explain, nbytes, integer_argument("check", check, least=0))
    if isinstance(loader, torch_data.DataLoader):
        return _optimize_loader(loader, options)
    advice = _what_to_pass(loader)
    if isinstance(loader, Dataset) or (_is_indexable(loader) and not advice):
        return _optimize_dataset(loader, options)
    raise ArgumentTypeError(f"expected a DataLoader or a dataset, got {type_name(loader)}.{advice}")


def _is_indexable(value: object) -> bool:
    return hasattr(type(value), "__getitem__") and not isinstance(value, (str, bytes))


class _Options(NamedTuple):
    explain: bool
    cache: int | None
    check: int


def _warn_of_unused_cache() -> None:
    warnings.warn(
        "fastcollate: cache= does nothing here, since the dataset is loaded as it is. "
        "explain=True says why.",
        stacklevel=4,
    )


def _planned(loader: torch_data.DataLoader[Any], options: _Options) -> Plan:
    plan = Plan(loader)
    if options.cache is not None:
        stores.require_room(options.cache)
    if options.check:
        check_batches(loader, plan, options.check)
    if options.cache is not None and plan.can_cache:
        plan.use_cache(stores.new_store(options.cache))
    return plan


def _optimize_dataset(dataset: Any, options: _Options) -> object:
    is_checked = options.check and not isinstance(dataset, IterableDataset)
    if is_checked and not hasattr(dataset, "__len__"):
        raise ArgumentTypeError("check: a dataset without a length can only be checked in a loader")
    plan = _planned(torch_data.DataLoader(dataset, _CHECKED_BATCH_SIZE), options)
    if options.cache is not None and not plan.can_cache:
        _warn_of_unused_cache()
    if options.explain:
        print(plan.dataset_explanation())
    faster = plan.standalone_dataset()
    return dataset if faster is None else faster


def _optimize_loader(loader: torch_data.DataLoader[Any], options: _Options) -> object:
    if own := _own_methods(type(loader)):
        if options.cache is not None:
            _warn_of_unused_cache()
        if options.explain:
            print(
                f"loader: kept as it is, because {type(loader).__name__} has its own "
                f"{', '.join(own[:3])}.\n  to gain most: If a framework made it from a loader of "
                "yours, optimize that one first."
            )
        return loader
    plan = _planned(loader, options)
    if options.cache is not None and not plan.can_cache:
        _warn_of_unused_cache()
    if options.explain:
        print(plan.explanation())
    return _rebuilt(loader, plan.dataset, plan.collate_fn)


def _what_to_pass(wrapper: object) -> str:
    """Returns advice for an object that holds or builds loaders, or else an empty string."""
    for name, value in getattr(wrapper, "__dict__", {}).items():
        if isinstance(value, torch_data.DataLoader):
            return f"\nOptimize the loader inside it: x.{name} = fastcollate.optimize(x.{name})."
    if hasattr(type(wrapper), "get_train_dataloader"):
        return (
            "\nIt builds its own loader. Give it fastcollate.optimize(dataset). For its collator "
            "to be native too, which a table needs, make fast = fastcollate.optimize(DataLoader("
            "dataset, collate_fn=collator)), and give it fast.dataset and fast.collate_fn."
        )
    if hasattr(type(wrapper), "train_dataloader"):
        return (
            "\nOptimize the dataset or the loader that you give it, or the loader that "
            "train_dataloader() returns."
        )
    members = wrapper.values() if isinstance(wrapper, dict) else wrapper
    first = next(iter(members), None) if isinstance(members, (list, tuple, ValuesView)) else None
    if isinstance(first, (torch_data.DataLoader, Dataset)) or hasattr(type(first), "__getitems__"):
        return "\nOptimize each of its members."
    return ""


def _own_methods(kind: type) -> list[str]:
    """Returns the names of a loader class's methods that a rebuilt loader would lose."""
    classes = (base for base in kind.__mro__ if base not in DataLoader.__mro__)
    return [
        name
        for base in classes
        for name, member in vars(base).items()
        if name not in _HARMLESS
        and (
            callable(member)
            or isinstance(member, (property, classmethod, functools.cached_property))
        )
    ]


def _rebuilt(loader: torch_data.DataLoader[Any], dataset: Any, collate_fn: Any) -> DataLoader[Any]:
    given = vars(loader)  # reading an attribute would settle num_workers="auto"
    extras = ("worker_method", "split_batches", "device") if isinstance(loader, DataLoader) else ()
    arguments = {name: given[name] for name in (*PASSED_ON, *extras) if name in given}
    arguments |= {"collate_fn": collate_fn, "batch_size": loader.batch_size}
    if not arguments["num_workers"]:  # which may have been set to 0 later
        arguments |= {"prefetch_factor": None, "persistent_workers": False}
    else:
        arguments["multiprocessing_context"] = loader.multiprocessing_context
    batches: Any = loader.batch_sampler
    if batches is not None and loader.batch_size is None:
        arguments |= {"batch_size": 1, "batch_sampler": batches}
    elif not isinstance(dataset, IterableDataset):
        arguments["sampler"] = loader.sampler
    result = DataLoader(dataset, **arguments)
    # The very batch sampler, whose size may be changed later, and what a subclass has added.
    added = {name: value for name, value in given.items() if name not in vars(result)}
    vars(result).update({name: value for name, value in added.items() if name[0] != "_"})
    vars(result)["batch_sampler"] = batches
    if isinstance(loader, DataLoader):
        loader._checkpointer.share_loaded_state(result._checkpointer)
    return result
