"""Chooses a faster dataset and collate function for a loader, each with the reason."""

from typing import Any

from torch.utils import data as torch_data
from torch.utils.data import ConcatDataset, IterableDataset, TensorDataset

from .. import _integrations
from .._collate.api import DefaultCollate
from .._collate.intercepting import Intercepting
from .._collate.replacement import Replacement
from .._collate.request import is_ours
from .._collate.stand_in import name_of
from .._images.pipeline import Pipeline
from .._optimize.proxy import is_twin, twin_of
from .._readers.resolver import OurDataset, as_ours, inherits, inner_dataset


def choose_collate_fn(loader: torch_data.DataLoader[Any]) -> tuple[Any, str]:
    function = loader.collate_fn
    name = name_of(function)
    if is_ours(function) or isinstance(function, Intercepting):
        return function, "kept: it is native already."
    if function is torch_data.default_collate:
        return (
            DefaultCollate(),
            "default_collate is replaced by a native one, as fastcollate.stack.",
        )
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


def choose_dataset(loader: torch_data.DataLoader[Any], collate_fn: Any) -> tuple[Any, str]:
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
