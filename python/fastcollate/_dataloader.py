"""`DataLoader`."""

import functools
import inspect
import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Protocol, SupportsIndex, TypeVar, cast

import torch
from torch.utils import data as torch_data

from ._collate.api import stack
from ._compat import callers, loaders
from ._compat.eager import eager
from ._errors import ArgumentError, ArgumentTypeError, integer_argument
from ._loader.config import LoaderConfig, LoaderExtras
from ._loader.iterator import Iterator, StartupStats
from ._loader.resume import formats
from ._loader.resume.checkpointer import Checkpointer
from ._loader.sampling import as_arrays
from ._memory import accelerator
from ._pickling import PicklesAsArguments
from ._tuning.auto import choose_worker_count

_Sample_co = TypeVar("_Sample_co", covariant=True)
_TORCH_HAS_IN_ORDER = "in_order" in inspect.signature(torch_data.DataLoader.__init__).parameters
_STALL_SECONDS = 1.0  # of start-up in all, below which it is not worth a warning


class _Indexable(Protocol[_Sample_co]):
    """Torch's loader runs on a list or an array too, though its annotation asks for a Dataset."""

    def __getitem__(self, index: Any, /) -> _Sample_co: ...


class DataLoader(torch_data.DataLoader[_Sample_co], LoaderExtras, PicklesAsArguments):
    """A subclass of torch's loader, with the same arguments and defaults, that uses `stack`.

    For the same sampler and generator, every mode yields torch's batches in torch's order. Random
    augmentations differ with threads and with split batches. Only the arguments that are new or
    take new values are listed here. Arguments that conflict are refused at construction.

    Args:
        num_workers: As in torch, or ``"auto"``: a few seconds of trials pick the count when it is
            first needed, and ``loader.num_workers`` is then that count.
        worker_method: ``"thread"`` loads in threads, which start at once and pickle nothing. The
            dataset must be thread-safe. An iterable dataset is read by one thread.
        split_batches: All workers fill rows of the same batch. ``prefetch_factor`` then counts
            batches in all, one by default, and the collate function runs in this process.
        device: The device to move each batch to. The copy to a CUDA device runs one batch ahead,
            on a side stream.
    """

    def __init__(
        self,
        dataset: torch_data.Dataset[_Sample_co] | _Indexable[_Sample_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        num_workers: SupportsIndex | Literal["auto"] = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        worker_method: Literal["multiprocessing", "thread"] = "multiprocessing",
        split_batches: bool = False,
        device: torch.device | str | int | None = None,
    ) -> None:
        if isinstance(num_workers, str) and num_workers != "auto":
            raise ArgumentError(f'num_workers: expected an integer or "auto", got {num_workers!r}')
        if worker_method not in ("multiprocessing", "thread"):
            raise ArgumentError(
                f'worker_method: expected "multiprocessing" or "thread", got {worker_method!r}'
            )
        if not (in_order or _TORCH_HAS_IN_ORDER):
            raise ArgumentError("in_order=False needs torch 2.6 or newer")
        if collate_fn is None and (batch_size is not None or batch_sampler is not None):
            collate_fn = stack
        self.worker_method, self.split_batches = worker_method, bool(split_batches)
        self.device = None if device is None else _device_argument(device)
        if split_batches and num_workers and prefetch_factor is None:
            prefetch_factor = 1
        count = 1 if num_workers == "auto" else _count_argument(num_workers)
        super().__init__(
            cast("torch_data.Dataset[_Sample_co]", dataset),
            batch_size,
            shuffle,
            sampler,
            cast("Iterable[list[Any]] | None", batch_sampler),
            count,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            cast("Callable[[int], None] | None", worker_init_fn),
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            **({} if in_order else {"in_order": False}),
        )
        _refuse_conflicts(LoaderConfig.of(self))
        if num_workers == "auto":
            vars(self).update(num_workers="auto", prefetch_factor=prefetch_factor)

    # The value stays in vars(self) under its own name, where Lightning looks for it.
    @property
    def num_workers(self) -> int:
        if vars(self)["num_workers"] == "auto":
            self._settle(choose_worker_count(LoaderConfig.of(self, num_workers=0)))
        return vars(self)["num_workers"]  # type: ignore[no-any-return]

    @num_workers.setter
    def num_workers(self, count: int) -> None:
        vars(self)["num_workers"] = count

    def _settle(self, count: int) -> None:
        vars(self)["num_workers"] = count
        if count and self.prefetch_factor is None:
            self.prefetch_factor = 2

    @functools.cached_property
    def _startup_stats(self) -> StartupStats:
        return StartupStats()

    @functools.cached_property
    def _checkpointer(self) -> Checkpointer:
        checkpointer = Checkpointer()
        if (state := vars(self).pop("_loaded_state", None)) is not None:  # from a pickle
            checkpointer.expect(self._config(), formats.unpack(state))
        return checkpointer

    def _config(self) -> LoaderConfig:
        """Returns the arguments as they are now, without settling ``num_workers="auto"``."""
        count = vars(self)["num_workers"]
        return LoaderConfig.of(self, num_workers=0 if count == "auto" else count)

    @eager
    def __iter__(self) -> Any:
        if not (self.persistent_workers and self.num_workers):
            return self._get_iterator()
        if (
            not self._checkpointer.will_resume()
            and isinstance(self._iterator, Iterator)
            and self._iterator.restart(loaders.reported_length(self))
        ):
            self._follow(self._iterator)
        else:
            self._iterator = None
            self._iterator = self._get_iterator()
        return self._iterator

    def _get_iterator(self) -> Any:
        config = LoaderConfig.of(self, num_workers=self.num_workers)
        quicker = config.index_sampler
        if not config.split_batches:
            quicker = as_arrays(quicker, config.dataset)
        progress, sampler = self._checkpointer.begin(config, quicker)
        self._warn_of_startup()
        config = config.replace(index_sampler=sampler, prefetch_factor=config.depth)
        iterator = Iterator(config, self._startup_stats, loaders.reported_length(self), progress)
        self._follow(iterator)
        return iterator

    def _follow(self, iterator: Iterator) -> None:
        length = callers.lightnings_epoch_length(self)
        iterator.lags = length == math.inf
        self._checkpointer.follow(iterator.loop, iterator.progress, length)

    def state_dict(self) -> dict[str, Any]:
        """Returns the place after the last batch that your loop has received.

        The state is small, and always has the same keys. It loads under ``torch.load``'s default
        safety, provided that the dataset's and the sampler's own states do.
        """
        return self._checkpointer.save(self._config(), vars(self)["num_workers"])

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop go on from a saved place, or start a new epoch if that one had ended.

        It also restores the global random number generators of torch, Python and NumPy, and those
        that the dataset, the sampler and the collate function hold.

        Args:
            state: What `state_dict` returned.

        Raises:
            CollateError: If the state is from a newer version, or a loader with other batches.
        """
        if isinstance(state, Mapping) and not state:
            self._checkpointer.clear()
        else:
            saved, config = formats.unpack(state), self._config()
            takes_count = vars(self)["num_workers"] == "auto" and saved["workers"] != "auto"
            if takes_count:
                config = config.replace(num_workers=saved["workers"])
            self._checkpointer.load(config, saved)
            if takes_count:
                self._settle(saved["workers"])
        self._iterator = None

    def __getstate__(self) -> dict[str, Any]:
        waiting = self._checkpointer.waiting_state()
        state = {name: value for name, value in vars(self).items() if name != "_checkpointer"}
        return state | {"_loaded_state": waiting and formats.pack(waiting)}

    def check_worker_number_rationality(self) -> None:
        """Threads that wait on I/O should outnumber the CPUs."""
        if self.worker_method != "thread":
            super().check_worker_number_rationality()

    def _warn_of_startup(self) -> None:
        past = self._startup_stats
        dominates = past.startup > max(_STALL_SECONDS, past.total / 2)
        if dominates and not (past.warned or self.persistent_workers):
            past.warned = True
            warnings.warn(
                f"fastcollate: starting workers took {past.startup:.1f} s of this loader's "
                f"{past.total:.1f} s so far. Pass persistent_workers=True to start them once, or "
                'worker_method="thread" if the dataset is thread-safe.',
                stacklevel=4 + hasattr(DataLoader.__iter__, "__wrapped__"),  # as `eager` has it
            )


def _count_argument(count: Any) -> int:
    """Torch takes a flag or 0.0 too, and has its own words for a negative number."""
    is_whole = isinstance(count, numbers.Real) and float(count).is_integer()
    return int(count) if is_whole else integer_argument("num_workers", count, least=0)


def _device_argument(device: Any) -> torch.device:
    try:
        chosen = torch.device("cuda", device) if type(device) is int else torch.device(device)
    except TypeError:
        raise ArgumentTypeError(f"device: expected a device or its name, got {device!r}") from None
    except RuntimeError as error:
        raise ArgumentError(f"device: {error}") from None
    if chosen.type == "cuda" and not accelerator.has_cuda():
        raise ArgumentError(f"device: {chosen} was asked for, but CUDA is not available")
    return chosen


def _refuse_conflicts(config: LoaderConfig) -> None:
    threads, split = config.uses_threads, config.split_batches
    conflicts = {
        "timeout needs num_workers > 0: without workers, nothing can interrupt a load": (
            config.timeout > 0 and not config.num_workers
        ),
        "prefetch_factor: expected at least 1, got 0": config.prefetch_factor == 0,
        'multiprocessing_context starts processes, and worker_method="thread" uses none': (
            threads and config.multiprocessing_context is not None
        ),
        "split_batches=True needs num_workers > 0": split and not config.num_workers,
        "split_batches=True needs a map-style dataset: an iterable's rows cannot be dealt out": (
            split and config.is_iterable
        ),
        "split_batches=True needs batches to split: pass batch_size or batch_sampler": (
            split and not config.batched
        ),
        "a DataPipe is seeded and sharded by torch's own workers, so it needs worker_method="
        '"multiprocessing" and split_batches=False': config.is_datapipe and (threads or split),
    }
    for reason, applies in conflicts.items():
        if applies:
            raise ArgumentError(reason)
