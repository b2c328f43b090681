"""PyTorch batches assembled at memory bandwidth, in reused buffers."""

from . import _integrations as _integrations
from . import _stored_names as _stored_names
from ._collate.api import Collate, pad, stack
from ._collate.rules.base import Keep
from ._collate.rules.concat import Concat, Packed
from ._collate.rules.pad import Pad, Padded
from ._collate.rules.stack import Stack
from ._dataloader import DataLoader
from ._datasets.array import ArrayDataset
from ._datasets.batch import BatchDataset
from ._datasets.row import RowDataset
from ._datasets.table import TableDataset
from ._datasets.window import WindowDataset
from ._errors import CollateError
from ._images.transform import Transform
from ._memory.settings import configure
from ._memory.usage import empty_cache, stats
from ._optimize_loader import optimize
from ._tuning.api import tune

__all__ = [
    "ArrayDataset",
    "BatchDataset",
    "Collate",
    "CollateError",
    "Concat",
    "DataLoader",
    "Keep",
    "Packed",
    "Pad",
    "Padded",
    "RowDataset",
    "Stack",
    "TableDataset",
    "Transform",
    "WindowDataset",
    "configure",
    "empty_cache",
    "optimize",
    "pad",
    "stack",
    "stats",
    "tune",
]

for _name in __all__:  # Pickles then name no private module.
    globals()[_name].__module__ = __name__
_stored_names.install_old_names()
