"""`optimize`."""

import functools
from typing import Any, TypeVar

from torch.utils import data as torch_data
from torch.utils.data import ConcatDataset, IterableDataset, TensorDataset

from . import _integrations
from ._collate.api import stack
from ._collate.field import type_name
from ._collate.intercepting import Intercepting
from ._collate.receiver import is_ours
from ._collate.replacement import Replacement, name_of
from ._dataloader import DataLoader
from ._datasets.twin import is_twin, twin_of
from ._datasets.wrappers import OurDataset, as_ours, inherits, inner_dataset
from ._errors import ArgumentTypeError
from ._images.pipeline import Pipeline
from ._loader.config import PASSED_ON

_Sample = TypeVar("_Sample")
_HARMLESS = ("__init__", "__repr__", "__str__", "__class_getitem__", "__annotate_func__")


def optimize(
    loader: torch_data.DataLoader[_Sample], *, explain: bool = False
) -> torch_data.DataLoader[_Sample]:
    """A `DataLoader` with the same arguments, sampler and batches, that makes them faster.

    A dataset or collate function that it knows is replaced by a native one. In any other collate
    function, the large copies become native. It loads nothing, draws no random number, and leaves
    `loader` as it is. The gain lies in the result's ``dataset`` and ``collate_fn``, so it survives
    a framework that builds its own loader from those.

    Args:
        loader: One whose class has methods of its own, such as ``__iter__``, is returned as it is.
        explain: Print what changed, what did not, and what would gain more.
    """
    if not isinstance(loader, torch_data.DataLoader):
        raise ArgumentTypeError(f"expected a DataLoader, got {type_name(loader)}")
    result = loader
    if own := _own_methods(type(loader)):
        notes = {
            "loader": f"kept as it is: {type(loader).__name__} has its own {', '.join(own[:3])}. "
            "If a framework made it from a loader of yours, optimize that one first."
        }
    else:
        collate_fn, collate_note = _choose_collate_fn(loader)
        dataset, dataset_note = _choose_dataset(loader, collate_fn)
        result = _rebuilt(loader, dataset, collate_fn)
        notes = {"dataset": dataset_note, "collate_fn": collate_note, "loader": _advice(result)}
    if explain:
        print("\n".join(f"{part}: {note}" for part, note in notes.items()))
    return result


def _own_methods(kind: type) -> list[str]:
    """Those that a rebuilt loader would lose."""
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


def _choose_collate_fn(loader: torch_data.DataLoader[Any]) -> tuple[Any, str]:
    function = loader.collate_fn
    name = name_of(function)
    if is_ours(function) or isinstance(function, Intercepting):
        return function, "kept: it is native already."
    if function is torch_data.default_collate:
        return stack, "default_collate is replaced by fastcollate.stack."
    if function is torch_data.default_convert:
        return function, "kept: with batch_size=None there is nothing to collate."
    found = _integrations.replacement_for(function)
    if isinstance(found, Replacement):
        return found, f"{name} is replaced by a native one, with the same result."
    return Intercepting(function), (
        f"{name} runs as it is{f', because {found}' if found else ''}. Its large torch.stack, "
        "torch.cat, pad_sequence and default_collate calls become native, for as long as that "
        "pays. To skip Python for each sample too, express it as a fastcollate.Collate."
    )


def _leaves(dataset: Any) -> list[Any]:
    """The datasets inside any `Subset` and `ConcatDataset`."""
    while (inner := inner_dataset(dataset)) is not None:
        dataset = inner
    if inherits(dataset, ConcatDataset):
        return [leaf for member in dataset.datasets for leaf in _leaves(member)]
    return [dataset]


def _why_not_gathered(leaf: Any) -> str | None:
    ours = as_ours(leaf)
    if inherits(leaf, TensorDataset) or (ours and (ours._gathered_arrays or ours._selector)):
        return None
    if reason := _integrations.why_not_selected(leaf):
        return reason
    if _integrations.selector_for(leaf):
        return None
    if isinstance(leaf, list):
        return "its samples are Python objects. For dicts of numbers, TableDataset would hold none"
    return (
        "its own code makes each sample. For rows of arrays, a table or windows, use ArrayDataset, "
        "TableDataset or WindowDataset. For large samples that are made anew, use BatchDataset. "
        "For images, wrap its transform in fastcollate.Transform"
    )


def _choose_dataset(loader: torch_data.DataLoader[Any], collate_fn: Any) -> tuple[Any, str]:
    dataset = loader.dataset
    name = type(dataset).__name__
    if is_twin(dataset) or isinstance(dataset, OurDataset):
        return dataset, "kept: it is native already."
    reason: str | None
    if isinstance(dataset, IterableDataset):
        reason = "a stream gives its samples one by one"
    elif loader.batch_sampler is None or getattr(loader, "split_batches", False):
        reason = "the loader does not ask it for whole batches"
    elif all(map(_integrations.image_reader_for, _leaves(dataset))):
        twin = twin_of(dataset, _integrations.image_reader_for, has_images=True)
        return twin, f"{name} {_image_note(_leaves(dataset))}"
    else:
        reason = next(filter(None, map(_why_not_gathered, _leaves(dataset))), None)
    if reason is None and not is_ours(collate_fn):
        reason = "the collate function needs samples. With a native one, it would be gathered"
    if reason is not None:
        return dataset, f"{name} is kept, because {reason}."
    twin = twin_of(dataset, _integrations.selector_for)
    return twin, f"{name} is gathered natively, with no Python for each sample."


def _image_note(leaves: list[Any]) -> str:
    others = [name for leaf in leaves for name in Pipeline(leaf.transform).unknown_steps]
    if not others:
        return "has its images decoded and transformed natively, on all threads."
    return (
        f"has its images transformed one by one, because of {', '.join(dict.fromkeys(others))}. "
        "The steps around those are native. Without them, a batch would be done on all threads."
    )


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
    return result


def _advice(loader: DataLoader[Any]) -> str:
    note = "a fastcollate.DataLoader with the same arguments and sampler."
    if vars(loader)["num_workers"] and is_twin(loader.dataset):
        return f"{note} A batch that is wholly native is often as fast with num_workers=0."
    if vars(loader)["num_workers"] and not loader.persistent_workers:
        return f"{note} persistent_workers=True would start its workers only once."
    return f"{note} fastcollate.tune(loader) finds its best worker count."
