"""Patches torch's loader in each Python process that descends from ``fastcollate run``.

That command puts this folder on ``PYTHONPATH``, so Python runs this file as it starts. It imports
nothing large: a script may set variables for torch before it imports that. It is the one place
where this package patches another.
"""

import functools
import importlib
import importlib.machinery
import importlib.util
import os
import sys
import time
from typing import Any

_STARTED = time.perf_counter()
_LOADERS = "torch.utils.data.dataloader"


@functools.cache
def _run() -> Any:
    return importlib.import_module("fastcollate._run").Run(_STARTED)


def _patch(module: Any) -> None:
    loaders, iterators = module.DataLoader, module._BaseDataLoaderIter
    make_loader, iterate = loaders.__init__, loaders.__iter__
    make_iterator, advance = iterators.__init__, iterators.__next__

    @functools.wraps(make_loader)
    def init_loader(self: Any, *arguments: Any, **options: Any) -> None:
        make_loader(self, *arguments, **options)
        _run().note_loader(self, sys._getframe(1))

    @functools.wraps(make_iterator)
    def init_iterator(self: Any, loader: Any, *arguments: Any, **options: Any) -> None:
        make_iterator(self, loader, *arguments, **options)
        if (account := _run().account_of(loader)) is not None:
            self._fastcollate_parts = account.parts_for(loader)
            self._dataset, self._collate_fn = self._fastcollate_parts.faster
            self._fastcollate_account = account.waiting

    @functools.wraps(iterate)
    def timed_iter(self: Any) -> Any:
        start, iterator = time.perf_counter(), iterate(self)
        if (waiting := getattr(iterator, "_fastcollate_account", None)) is not None:
            waiting.seconds += time.perf_counter() - start
        return iterator

    @functools.wraps(advance)
    def timed_next(self: Any) -> Any:
        start, batch = time.perf_counter(), advance(self)
        if (waiting := getattr(self, "_fastcollate_account", None)) is not None:
            waiting.seconds += time.perf_counter() - start
            waiting.batches += 1
        return batch

    # `inspect.getfullargspec` does not look through a wrapper. Torch has imported that module.
    vars(init_loader)["__signature__"] = importlib.import_module("inspect").signature(make_loader)
    loaders.__init__, loaders.__iter__ = init_loader, timed_iter
    iterators.__init__, iterators.__next__ = init_iterator, timed_next


class _Finder:
    """Waits for the import of torch's loaders."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != _LOADERS:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        if spec is not None and importlib.util.find_spec("fastcollate") is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                _patch(module)

            spec.loader.exec_module = execute_and_patch
        return spec


def _run_the_file_that_this_one_hides() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    _run_the_file_that_this_one_hides()
