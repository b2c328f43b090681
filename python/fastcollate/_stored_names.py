"""Keeps pickles from earlier releases opening, by giving what has moved its old name too."""

import sys
import types

from ._batch.row_threads import RowThreadPool
from ._dataloader import DataLoader
from ._ipc import memmap
from ._loader.iterator import StartupStats
from ._optimize.proxy import proxy_of
from ._readers.row_writer import FieldSpec

_MOVED = {
    "_datasets.crew.Crew": RowThreadPool,
    "_datasets.memmap._open": memmap._open,
    "_datasets.row_writer.FieldSpec": FieldSpec,
    "_datasets.twin.twin_of": lambda dataset, *_: proxy_of(dataset),
    "_integrations.image_reader_for": None,
    "_integrations.selector_for": None,
    "_datasets.views._Spec": FieldSpec,
    "_loader.api.DataLoader": DataLoader,
    "_loader.iterator.Ledger": StartupStats,
}

for _old, _kind in _MOVED.items():
    _module, _, _name = f"{__package__}.{_old}".rpartition(".")
    setattr(sys.modules.setdefault(_module, types.ModuleType(_module)), _name, _kind)
