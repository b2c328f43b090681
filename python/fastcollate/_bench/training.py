"""Small training runs on the CPU: the same model, seed and batches, with only the loader changed.

A round is a whole run, from a new model. Every contender must give the same loss at every step.
"""

import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from .._optimize_loader import optimize
from . import images, jobs, library_jobs
from .jobs import Loader, shuffled
from .workload import OURS, START_METHOD, TORCH, Training, Trial, Workload

_CIFAR_IMAGES = 2048


class _Task(NamedTuple):
    model: Callable[[], nn.Module]
    loss: Callable[[nn.Module, Any], torch.Tensor]  # from the model and a batch


def _train(task: _Task, loader: Loader) -> Training:
    torch.manual_seed(0)
    model = task.model()
    optimizer = torch.optim.Adam(model.parameters())
    losses, computing = [], 0.0
    start = time.perf_counter()
    for batch in loader:
        arrived = time.perf_counter()
        optimizer.zero_grad()
        loss = task.loss(model, batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        computing += time.perf_counter() - arrived
    return Training(1 - computing / (time.perf_counter() - start), tuple(losses))


def _data(loader: Callable[[int], Loader], batch_size: int) -> Loader:
    """Makes the loader, after the optimizer's imports, which would count as the run's memory."""
    torch.optim.Adam(nn.Linear(1, 1).parameters())
    return loader(batch_size)


def _trial(task: _Task, change: Callable[[Loader], Loader] | None, loader: Loader) -> Trial:
    loader = change(loader) if change else loader
    runs: list[Training] = []
    return Trial(
        lambda: runs.append(_train(task, loader)),
        len(loader),
        has_workers=loader.num_workers > 0,
        training=runs.pop,
    )


def _cifar(workers: int, batch_size: int) -> Loader:
    dataset, _ = images.cifar(batch_size)
    dataset.data, dataset.targets = dataset.data[:_CIFAR_IMAGES], dataset.targets[:_CIFAR_IMAGES]
    # Workers that restart take their seeds from the run's, so that each run draws the same crops.
    context = START_METHOD if workers else None
    return DataLoader(
        dataset, batch_size, True, num_workers=workers, multiprocessing_context=context
    )


def _convolutional() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in (3, 32), (32, 64), (64, 64):
        layers += nn.Conv2d(inputs, outputs, 3), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 2 * 2, 10))


def _classification_loss(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    return functional.cross_entropy(model(batch[0]), batch[1])


class _GraphNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers = import_module("torch_geometric.nn")
        self.network, self.pool = layers.GIN(9, 64, num_layers=3), layers.global_mean_pool
        self.head = nn.Linear(64, 1)

    def forward(self, graphs: Any) -> object:
        nodes = self.network(graphs.x, graphs.edge_index)
        return self.head(self.pool(nodes, graphs.batch)).squeeze(1)


def _graphs(batch_size: int) -> Loader:
    torch.manual_seed(0)
    return library_jobs.graph_loader(True, batch_size)


def _regression_loss(model: nn.Module, graphs: Any) -> torch.Tensor:
    return functional.mse_loss(model(graphs), graphs.y)


def _forecaster() -> nn.Module:
    series = jobs.Series
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(series.PAST * series.CHANNELS, 256),
        nn.ReLU(),
        nn.Linear(256, 256),
        nn.ReLU(),
        nn.Linear(256, series.FUTURE * series.CHANNELS),
    )


def _series(batch_size: int) -> Loader:
    return shuffled(jobs.Series(300), batch_size)


def _forecast_loss(model: nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return functional.mse_loss(model(batch["past"]), batch["future"].flatten(1))


def _run(
    name: str,
    description: str,
    batch_size: int,
    sample_bytes: int,
    loader: Callable[[int], Loader],
    task: _Task,
    ours: Callable[[Loader], Loader] = optimize,
    needs: tuple[str, ...] = (),
) -> Workload:
    return Workload(
        f"train-{name}",
        f"{description}, batch {{n}}",
        batch_size,
        sample_bytes,
        partial(_data, loader),
        {OURS: partial(_trial, task, ours), TORCH: partial(_trial, task, None)},
        needs=needs,
        tunes_ours=True,
    )


def workloads() -> list[Workload]:
    return [
        *(
            _run(
                name,
                f"optimize, three convolutions on augmented 32 x 32 images, {workers} workers",
                128,
                3 * 32 * 32 * 4,
                partial(_cifar, workers),
                _Task(_convolutional, _classification_loss),
                needs=images.NEEDS,
            )
            for name, workers in {"cifar": 0, "cifar-workers": 2}.items()
        ),
        _run(
            "graphs",
            "optimize, a GIN of 3 layers of 64 on graphs of 10 to 40 nodes",
            128,
            2500,
            _graphs,
            _Task(_GraphNetwork, _regression_loss),
            needs=("torch_geometric",),
        ),
        _run(
            "forecaster",
            "WindowDataset, an MLP with 2 hidden layers of 256, from 96 steps to the next 24",
            256,
            120 * 7 * 4,
            _series,
            _Task(_forecaster, _forecast_loss),
            jobs.window_loader,
        ),
    ]
