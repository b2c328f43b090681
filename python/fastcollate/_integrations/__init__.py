"""One module for each outside library. It is imported when a type of that library is first met.

Before its first use, an adapter is compared with its library on a tiny sample. So a library whose
behaviour has changed costs speed, and never correctness.
"""

import importlib

from .._collate import adapters

_LIBRARIES = "monai", "tensordict", "torchvision"


def _find_adapter(kind: type) -> adapters.Adapter | None:
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    for library in packages.intersection(_LIBRARIES):
        module = importlib.import_module(f".{library}", __name__)
        adapter: adapters.Adapter | None = module.adapter_for(kind)
        if adapter is not None:
            return adapter
    return None


adapters.finders.append(_find_adapter)
