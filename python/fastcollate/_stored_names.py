"""The one module through which pickles find whatever of ours has no public name.

This module never moves. Its attributes are the names that `stored_as` has given, and neither such
a name nor the arguments or state that go with it may change. Pickles from the releases 968c609 and
21f8b53 named files instead, and the table here keeps them opening.
"""

import functools
import importlib
import importlib.util
import sys
import types

from . import _errors
from ._loader.iterator import StartupStats
from ._optimize.proxy import proxy_of
from ._pickling import by_stored_name
from ._readers.early_copy import EarlyCopy
from ._readers.row_writer import RowWriter

# What to import for the names whose definitions need an optional library.
_OPTIONAL = {
    "ArrowTable": "._tables.opening",
    "HuggingFaceTable": "._tables.opening",
    "TableFile": "._tables.opening",
    "open_arrow_table": "._tables.opening",
    "GraphCollater": "._integrations.torch_geometric",
    "MonaiCollate": "._integrations.monai",
    "TransformersCollator": "._integrations.transformers",
}

_ERRORS = (
    *("Argument", "ArgumentType", "Collate", "Compatibility", "EmptyBatch", "Mismatch"),
    *("MissingKey", "Nesting", "OutOfMemory", "OutOfRange", "Range", "Transport", "Unsupported"),
    *("Unwritten", "Worker"),
)

# Each name that a pickle from those releases can hold. A string is a public or a stored name.
OLD_NAMES: dict[str, object] = {
    "_batch.picked.Form": "ValueForm",
    "_batch.row_threads.RowThreadPool": "RowThreadPool",
    "_collate.api.Collate": "Collate",
    "_collate.api.pad": "pad",
    "_collate.api.stack": "stack",
    "_collate.intercepting.Intercepting": "InterceptingCollate",
    "_collate.rules.base.Keep": "Keep",
    "_collate.rules.concat.Concat": "Concat",
    "_collate.rules.concat.Packed": "Packed",
    "_collate.rules.conversion._DefaultDim": "DefaultDim",
    "_collate.rules.pad.Pad": "Pad",
    "_collate.rules.pad.Padded": "Padded",
    "_collate.rules.stack.Stack": "Stack",
    "_dataloader.DataLoader": "DataLoader",
    "_datasets.array.ArrayDataset": "ArrayDataset",
    "_datasets.batch.BatchDataset": "BatchDataset",
    "_datasets.crew.Crew": "RowThreadPool",
    "_datasets.early_copy.EarlyCopy": EarlyCopy,
    "_datasets.memmap._open": "open_memmap",
    "_datasets.row.RowDataset": "RowDataset",
    "_datasets.row_writer.FieldSpec": "FieldSpec",
    "_datasets.row_writer.RowWriter": RowWriter,
    "_datasets.table.TableDataset": "TableDataset",
    "_datasets.twin.twin_of": lambda dataset, *_: proxy_of(dataset),
    "_datasets.views._Spec": "FieldSpec",
    "_datasets.window.WindowDataset": "WindowDataset",
    "_datasets.window._Window": "Window",
    "_images.transform.Transform": "Transform",
    "_integrations.image_reader_for": None,  # an argument of twin_of
    "_integrations.monai.ListCollate": "MonaiCollate",
    "_integrations.selector_for": None,  # an argument of twin_of
    "_integrations.torch_geometric.GraphCollater": "GraphCollater",
    "_integrations.transformers.Collator": "TransformersCollator",
    "_ipc.memmap._open": "open_memmap",
    "_loader.api.DataLoader": "DataLoader",
    "_loader.iterator.Ledger": StartupStats,
    "_loader.iterator.StartupStats": StartupStats,
    "_memory.settings.configure": "configure",
    "_memory.usage.empty_cache": "empty_cache",
    "_memory.usage.stats": "stats",
    "_optimize.optimize": "optimize",
    "_tables.arrow.ArrowTable": "ArrowTable",
    "_tables.hugging_face.HuggingFaceTable": "HuggingFaceTable",
    "_tables.locations._File": "TableFile",
    "_tables.locations._open": "open_arrow_table",
    "_tuning.api.tune": "tune",
    "_tuning.isolation.OutOfTimeError": _errors.OutOfTimeError,
    "_tuning.isolation.UntouchableError": _errors.UntouchableError,
    "_tuning.report.Report": "Report",
    **{f"_errors.{kind}Error": getattr(_errors, f"{kind}Error") for kind in _ERRORS},
}


def __getattr__(name: str) -> object:
    if name in _OPTIONAL:
        importlib.import_module(_OPTIONAL[name], __package__)
    if name not in by_stored_name:
        raise AttributeError(f"a pickle names {name!r}, which this version of fastcollate lacks")
    return by_stored_name[name]


def _find_old(module: str, name: str) -> object:
    if f"{module}.{name}" not in OLD_NAMES:
        raise AttributeError(f"module 'fastcollate.{module}' has no attribute {name!r}")
    found = OLD_NAMES[f"{module}.{name}"]
    if not isinstance(found, str):
        return found
    return getattr(sys.modules[__package__], found, None) or __getattr__(found)


def install_old_names() -> None:
    """Makes each old module answer for its old names. One that is gone gets an empty stand-in.

    A module that is imported only on demand is left alone, so it must keep its old names itself
    for as long as it exists.
    """
    for module in {old.rpartition(".")[0] for old in OLD_NAMES}:
        path = f"{__package__}.{module}"
        if path not in sys.modules and importlib.util.find_spec(path) is None:
            sys.modules[path] = types.ModuleType(path)
        if path in sys.modules:
            vars(sys.modules[path])["__getattr__"] = functools.partial(_find_old, module)
