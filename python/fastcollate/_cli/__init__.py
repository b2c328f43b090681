"""The ``fastcollate`` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from .._bench.runner import BenchmarkError
from .._errors import CollateError
from . import bench, info, run, tune


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fastcollate")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in {"bench": bench, "info": info, "run": run, "tune": tune}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        if module is not run:
            command.add_argument("--json", action="store_true", help="print JSON instead of text")
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    try:
        options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # as in `fastcollate info | head`; Python flushes again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (BenchmarkError, CollateError) as error:
        print(f"fastcollate: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
