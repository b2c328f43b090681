"""Workloads that hold a feature against the same job without it: wrapping, casting, subclasses."""

import importlib
import itertools
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from .._collate.api import Collate, stack
from .._collate.rules.stack import Stack
from .._datasets.array import ArrayDataset
from .._datasets.batch import BatchDataset
from .._tuning.reading import read
from .stacking import Resident, stock_loader
from .workload import OURS, CollateFunction, Contender, Goal, Trial, Workload, call, nbytes, tensors

_PLAIN, _WRITING = "the plain dataset", "writing the output"
_SOURCE_BYTES = 256 << 20
_SMALL_IMAGE, _SUBCLASS_SHAPE = (3, 32, 32), (3, 92, 92)  # the second has 100 kB of float32


class _Made(Dataset[object]):
    def __init__(self, make: Callable[[int], object], batch_size: int) -> None:
        self.make, self.batch_size = make, batch_size

    def __len__(self) -> int:
        return 20 * self.batch_size

    def __getitem__(self, index: int) -> object:
        return self.make(index)


def _image(shape: tuple[int, ...], index: int) -> object:
    return torch.full(shape, index + 1.0), index


def _graph(index: int) -> object:
    nodes = 10 + index % 31
    return {"x": torch.ones(nodes, 16), "edges": torch.ones(2, 3 * nodes, dtype=torch.int64)}


def _join_graphs(graphs: list[dict[str, torch.Tensor]]) -> object:
    return torch.cat([g["x"] for g in graphs]), torch.cat([g["edges"] for g in graphs], 1)


def _stack_and_scale(samples: list[object]) -> object:
    images, labels = stack(samples)
    return images.div_(255), labels


def _wrapped_loader(collate: CollateFunction, dataset: object) -> Trial:
    return stock_loader(BatchDataset(dataset), workers=0, collate_fn=collate)


def _wrapped(
    name: str,
    what: str,
    size: int,
    sample_bytes: int,
    data: Callable[[int], object],
    collate: CollateFunction,
) -> Workload:
    contenders = {
        OURS: partial(_wrapped_loader, collate),
        _PLAIN: partial(stock_loader, workers=0, collate_fn=collate),
    }
    title = f"BatchDataset over {{n}} {what}"
    return Workload(
        f"wrapped-{name}",
        title,
        size,
        sample_bytes,
        data,
        contenders,
        (Goal(0.95, (_PLAIN,)),),
        also_ours=(_PLAIN,),
    )


def _bytes_to_gather(row_bytes: int, count: int) -> tuple[torch.Tensor, list[list[int]]]:
    source = torch.ones(_SOURCE_BYTES // row_bytes, row_bytes, dtype=torch.uint8)
    sets = max(2, _SOURCE_BYTES // 4 // (count * row_bytes))
    return source, list(np.random.default_rng(0).integers(len(source), size=(sets, count)))


def _gather_with(collate: CollateFunction, data: tuple[torch.Tensor, list[list[int]]]) -> Trial:
    source, sets = data
    loader = DataLoader(
        ArrayDataset(source), batch_sampler=itertools.cycle(sets), collate_fn=collate
    )
    batches = iter(loader)
    return Trial(lambda: read(next(batches)))


def _index_and_cast(data: tuple[torch.Tensor, list[list[int]]]) -> Trial:
    source, sets = data[0], itertools.cycle(map(torch.as_tensor, data[1]))
    return Trial(lambda: read(source.index_select(0, next(sets)).float()))


def _write_output(data: tuple[torch.Tensor, list[list[int]]]) -> Trial:
    """Times writing as many bytes as the cast does, from rows that stay in cache."""
    total = len(data[1][0]) * data[0].shape[1]
    return call(stack, [torch.ones(1 << 14)] * (total >> 14))


def _cast(name: str, row_bytes: int, count: int) -> Workload:
    contenders: dict[str, Contender] = {
        OURS: partial(_gather_with, Collate(default=Stack(dtype=torch.float32))),
        "index_select, float": _index_and_cast,
        _WRITING: _write_output,
    }
    return Workload(
        f"gather-cast-{name}",
        f"gather of {{n}} uint8 rows of {name} as float32",
        count,
        4 * row_bytes,
        partial(_bytes_to_gather, row_bytes),
        contenders,
        (Goal(0.77, (_WRITING,)),),
        resident_bytes=_SOURCE_BYTES,
        also_ours=(_WRITING,),
    )


def _as_subclass(module: str, name: str, samples: list[torch.Tensor]) -> Trial:
    kind = getattr(importlib.import_module(module), name)
    return call(stack, [kind({"x": x}) if name == "TensorDict" else kind(x) for x in samples])


def _subclass(module: str, name: str) -> Workload:
    return Workload(
        f"subclass-{name.lower()}",
        f"{{n}} x {_SUBCLASS_SHAPE} float32, each a {module}.{name}",
        256,
        nbytes(_SUBCLASS_SHAPE, torch.float32),
        partial(tensors, _SUBCLASS_SHAPE, torch.float32),
        {OURS: partial(_as_subclass, module, name), "plain tensors": partial(call, stack)},
        (Goal(0.77, ("plain tensors",)),),
        needs=(module.partition(".")[0],),
        also_ours=("plain tensors",),
    )


def workloads() -> list[Workload]:
    small, medium = (partial(_Made, partial(_image, s)) for s in (_SMALL_IMAGE, (3, 80, 80)))
    resident = partial(Resident, torch.uint8, 20)
    kinds = (
        ("torchvision.tv_tensors", "Image"),
        ("monai.data", "MetaTensor"),
        ("tensordict", "TensorDict"),
    )
    return [
        _wrapped(
            "graphs", "graphs, own collate_fn", 128, 3000, partial(_Made, _graph), _join_graphs
        ),
        _wrapped("small", "images of 32 x 32", 256, 12_288, small, stack),
        _wrapped(
            "small-own", "images of 32 x 32, own collate_fn", 256, 12_288, small, _stack_and_scale
        ),
        _wrapped("medium", "images of 80 x 80", 128, 76_800, medium, stack),
        _wrapped("resident", "images that are in memory", 256, 150_528, resident, stack),
        _cast("128B", 128, 1 << 17),
        _cast("3kB", 3072, 4096),
        _cast("150kB", 150_528, 256),
        *(_subclass(*kind) for kind in kinds),
    ]
