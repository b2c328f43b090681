"""One module for each outside library. It is imported when a type of that library is first met.

Before its first use, an adapter is compared with its library on a tiny sample. So a library whose
behaviour has changed costs speed, and never correctness.
"""

import importlib
import sys
import types
from collections.abc import Iterator
from typing import Any

from .._collate import adapters
from .._collate.replacement import Replacement
from .._readers.images import ImageReader
from .._readers.resolver import Selector

_LIBRARIES = "datasets", "monai", "tensordict", "torch_geometric", "torchvision", "transformers"


def _answers(hook: str, subject: Any) -> Iterator[Any]:
    """From the modules for the libraries that have defined the subject, its class or a base."""
    kind = subject if isinstance(subject, type) else type(subject)
    owners = [subject] if isinstance(subject, types.FunctionType) else kind.__mro__
    packages = {str(owner.__module__).partition(".")[0] for owner in owners}
    for library in sorted(packages.intersection(_LIBRARIES)):
        if library == "datasets" and not hasattr(sys.modules.get(library), "arrow_dataset"):
            continue  # many projects have a module of their own by that name
        module = importlib.import_module(f".{library}", __name__)
        if hasattr(module, hook) and (answer := getattr(module, hook)(subject)) is not None:
            yield answer


def _find_adapter(kind: type) -> adapters.Adapter | None:
    return next(_answers("adapter_for", kind), None)


def replacement_for(collate_fn: object) -> Replacement | str | None:
    """A string tells why a function that we know cannot be replaced."""
    return next(_answers("replacement_for", collate_fn), None)


def selector_for(dataset: object) -> Selector | None:
    return next(_answers("selector_for", dataset), None)


def image_reader_for(dataset: object) -> ImageReader | None:
    return next(_answers("image_reader_for", dataset), None)


def why_not_selected(dataset: object) -> str | None:
    """For a dataset that we know, but cannot gather from."""
    return next(_answers("why_not_selected", dataset), None)


adapters.finders.append(_find_adapter)
