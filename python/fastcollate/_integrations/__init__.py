"""One module for each outside library. It is imported when a type of that library is first met.

Before its first use, an adapter is compared with its library on a tiny sample. So a library whose
behaviour has changed costs speed, and never correctness.
"""

import importlib
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any

from .._collate import adapters
from .._collate.replacement import Replacement, obstacle_to
from .._guards import Guards
from .._images import steps
from .._readers.protocol import Reader
from .._user_code import callees
from .._user_code.pending import Twin
from .._user_code.steps import describe_step as describe_users_step

_LIBRARIES = (
    *("datasets", "monai", "tensordict", "timm"),
    *("torch_geometric", "torchvision", "transformers"),
)


def _answers(hook: str, subject: object, *arguments: object) -> Iterator[Any]:
    """Yields what the modules say for the libraries that define the subject or its classes."""
    kind = subject if isinstance(subject, type) else type(subject)
    owners = [subject] if isinstance(subject, types.FunctionType) else kind.__mro__
    packages = {str(owner.__module__).partition(".")[0] for owner in owners}
    for library in sorted(packages.intersection(_LIBRARIES)):
        if library == "datasets" and not hasattr(sys.modules.get(library), "arrow_dataset"):
            continue  # many projects have a module of their own by that name
        module = importlib.import_module(f".{library}", __name__)
        if (
            hasattr(module, hook)
            and (answer := getattr(module, hook)(subject, *arguments)) is not None
        ):
            yield answer


def _find_adapter(kind: type) -> adapters.Adapter | None:
    return next(_answers("adapter_for", kind), None)


def replacement_for(collate_fn: object) -> Replacement | str | None:
    """Returns a native stand-in, or why a function that we know has none, or else None."""
    found: Replacement | None = next(_answers("replacement_for", collate_fn), None)
    return None if found is None else obstacle_to(type(found), collate_fn, Guards()) or found


def reader_for(dataset: object, guards: Guards) -> Reader | None:
    """Returns the reader of another library's dataset, or None if we do not know that library.

    Raises `Declined` for a dataset that we know, but cannot read as it is.
    """
    return next(_answers("reader_for", dataset, guards), None)


def copying_methods(dataset: object) -> Collection[str]:
    """Returns the methods with which frameworks make the dataset that they then load from."""
    return next(_answers("copying_methods", dataset), ())


def _describe_step(step: object, guards: Guards) -> steps.KnownStep | steps.Container | None:
    return next(_answers("describe_step", step, guards), None)


def _twin_for(function: types.FunctionType, guards: Guards) -> Twin | None:
    return next(_answers("twin_for", function, guards), None)


adapters.finders.append(_find_adapter)
steps.finders += _describe_step, describe_users_step
callees.twin_finders.append(_twin_for)
