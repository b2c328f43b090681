"""Find the fastest worker settings for a loader."""

import argparse
import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import json
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from .._errors import ArgumentError
from .._memory.stores import parse_size
from .._tuning.api import measure


def _size(text: str) -> int:
    if (nbytes := parse_size(text)) is None:
        raise argparse.ArgumentTypeError(f"expected a size such as 8GB or 512MiB, got {text!r}")
    return nbytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("loader", metavar="FILE_OR_MODULE:NAME", help="a loader, or a function that returns one")
    add("--seconds", type=float, default=30, help="the most to spend (default 30)")
    add("--memory-limit", type=_size, help="such as 8GB (default: half of the free memory)")
    add("--allow-threads", action="store_true", help="try threads too: the dataset is thread-safe")


def _import(where: str) -> ModuleType:
    """Under its own name, by which spawned workers find it too. So its main block does not run."""
    path = Path(where)
    is_file = path.suffix == ".py"
    if is_file and not path.is_file():
        raise ArgumentError(f"there is no file {where}")
    sys.path.insert(0, str(path.resolve().parent if is_file else Path.cwd()))
    sys.argv = [where]  # it may parse arguments as it is imported
    if not is_file:
        try:
            return importlib.import_module(where)
        except ModuleNotFoundError as error:
            if not f"{where}.".startswith(f"{error.name}."):
                raise
            raise ArgumentError(f"there is no module {where}") from None
    if path.stem in sys.modules:
        raise ArgumentError(f"{where} has the name of a module that is in use, so rename it")
    spec: Any = importlib.util.spec_from_file_location(path.stem, path.resolve())
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _find(location: str) -> Any:
    where, _, name = location.rpartition(":")
    if not where or not name:
        raise ArgumentError(
            f"expected FILE_OR_MODULE:NAME, as in train.py:loader, got {location!r}"
        )
    module = _import(where)
    try:
        found = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise ArgumentError(
            f"{where} has no {name!r}. It must be defined at the top level, outside any "
            "`if __name__ == '__main__'` block."
        ) from None
    return found() if callable(found) else found


def run(options: argparse.Namespace) -> None:
    with contextlib.redirect_stdout(sys.stderr):  # whatever the user's code prints
        loader = _find(options.loader)
        report = measure(loader, options.seconds, options.memory_limit, options.allow_threads)
    print(json.dumps(dataclasses.asdict(report), indent=2) if options.json else report)
