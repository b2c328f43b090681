"""Run a script or module, and speed up every torch DataLoader that it makes."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from .. import _compat
from .._errors import ArgumentError, integer_argument
from .._memory import stores
from .._run import SETTINGS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [--cache SIZE] [--check N] [--quiet] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    )
    add = parser.add_argument
    add("--cache", metavar="SIZE", help="memory for each rank's decoded images, such as 8GB")
    add("--check", metavar="N", type=int, default=0, help="compare N batches of each loader")
    add("--quiet", action="store_true", help="print no report")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    add("script", nargs=argparse.REMAINDER, help="the script and its arguments")


def _interpreter_options() -> list[str]:
    """Returns those that this process was started with, such as the ``-u`` of torchrun."""
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    return options[:-1] if options[-1:] == ["-m"] else options


def run(options: argparse.Namespace) -> None:
    """Becomes the script's Python, so its arguments, signals and exit status are its own."""
    command = options.script if options.module is None else ["-m", *options.module, *options.script]
    if command in ([], ["-m"]):
        raise ArgumentError("expected a script or -m MODULE, as in: fastcollate run train.py")
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise ArgumentError("run cannot reach the script's loaders under python -E, -I or -S")
    cache = None if options.cache is None else stores.size_argument("--cache", options.cache)
    if cache is not None:
        stores.require_room(cache)
    check = integer_argument("--check", options.check, least=0)
    startup = str(Path(_compat.__file__).with_name("startup"))
    environment = os.environ | {
        SETTINGS: json.dumps({"cache": cache, "check": check, "quiet": options.quiet}),
        "PYTHONPATH": os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")])),
    }
    command = [sys.executable, *_interpreter_options(), *command]
    if sys.platform == "win32":  # whose exec would return to the shell at once
        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)
