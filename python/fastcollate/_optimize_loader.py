"""`optimize`."""

import functools
from typing import Any, TypeVar, cast

from torch.utils import data as torch_data
from torch.utils.data import IterableDataset

from ._collate.field import type_name
from ._dataloader import DataLoader
from ._errors import ArgumentTypeError
from ._loader.config import PASSED_ON
from ._optimize.plan import Plan

_Sample = TypeVar("_Sample")
_HARMLESS = ("__init__", "__repr__", "__str__", "__class_getitem__", "__annotate_func__")


def optimize(
    loader: torch_data.DataLoader[_Sample], *, explain: bool = False
) -> DataLoader[_Sample]:
    """Returns a faster loader with the same arguments, sampler, batches and random draws.

    A dataset or collate function that it knows is replaced by a native one. In any other collate
    function, the large copies become native. It loads nothing, draws no random number, and leaves
    `loader` as it is. The gain lies in the result's ``dataset`` and ``collate_fn``, so it survives
    a framework that builds its own loader from those.

    Args:
        loader: Torch's loader or ours.
        explain: Print the plan: for each part, what runs natively, what does not, and the one
            change that would gain most.

    Returns:
        A `fastcollate.DataLoader`. But if the class of `loader` has methods of its own, such as
            ``__iter__``, then `loader` itself, which gains no ``state_dict``.
    """
    if not isinstance(loader, torch_data.DataLoader):
        raise ArgumentTypeError(
            f"expected a DataLoader, got {type_name(loader)}.{_what_to_pass(loader)}"
        )
    if own := _own_methods(type(loader)):
        if explain:
            print(
                f"loader: kept as it is, because {type(loader).__name__} has its own "
                f"{', '.join(own[:3])}.\n  to gain most: If a framework made it from a loader of "
                "yours, optimize that one first."
            )
        return cast("DataLoader[_Sample]", loader)
    plan = Plan(loader)
    if explain:
        print(plan.explanation())
    return _rebuilt(loader, plan.dataset, plan.collate_fn)


def _what_to_pass(wrapper: object) -> str:
    """Returns advice for an object that holds or builds loaders, or else an empty string."""
    for name, value in getattr(wrapper, "__dict__", {}).items():
        if isinstance(value, torch_data.DataLoader):
            return f"\nOptimize the loader inside it: x.{name} = fastcollate.optimize(x.{name})."
    if hasattr(type(wrapper), "get_train_dataloader"):
        return (
            "\nIt builds its own loader. Make fast = fastcollate.optimize(DataLoader(dataset, "
            "collate_fn=collator)), and give it fast.dataset and fast.collate_fn."
        )
    if hasattr(type(wrapper), "train_dataloader"):
        return "\nOptimize the loader that you give it, or that train_dataloader() returns."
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
