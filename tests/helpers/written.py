"""Makes datasets from the text of a ``__getitem__``, and loads them both ways."""

import itertools
import linecache
import os
import pathlib
import random
import textwrap
import warnings

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import fastcollate
from fastcollate._user_code.whole_batch import WholeBatchReader
from support import assert_same

LENGTH = 12
_numbers = itertools.count()


def define(source, **names):
    """Runs the source as a notebook runs a cell, and returns its globals."""
    file = f"<cell {next(_numbers)}>"
    linecache.cache[file] = len(source), None, source.splitlines(True), file
    space = {"np": np, "torch": torch, "os": os, "random": random, "Path": pathlib.Path, **names}
    space |= {"Dataset": Dataset, "__name__": "notebook"}
    exec(compile(source, file, "exec"), space)
    return space


def dataset_class(body, members=""):
    """Returns a class whose ``__getitem__(self, i)`` has that body, from line 3 on."""
    source = "class Own(Dataset):\n    def __getitem__(self, i):\n"
    source += textwrap.indent(textwrap.dedent(body).strip(), " " * 8) + "\n"
    source += textwrap.indent(textwrap.dedent(members), " " * 4) + "\n"
    source += f"    def __len__(self):\n        return {LENGTH}\n"
    source += "    def __init__(self, **held):\n        vars(self).update(held)\n"
    return define(source)["Own"]


def count_evaluations(monkeypatch):
    """Returns a list that gets the size of each batch that is evaluated at once."""
    sizes, read = [], WholeBatchReader.read

    def counting(self, indices, request):
        batch = read(self, indices, request)
        sizes.append(len(indices))
        return batch

    monkeypatch.setattr(WholeBatchReader, "read", counting)
    return sizes


def _epoch(loader):
    """Returns the batches, any error, the warnings and the next draw of each generator."""
    torch.manual_seed(1), np.random.seed(2), random.seed(3)
    batches, error = [], None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "fastcollate: starting workers")  # on a busy machine
        try:
            batches.extend(loader)
        except Exception as raised:
            error = raised
    # Torch gives some warnings once in a process, and so to only one side.
    texts = {str(each.message) for each in caught if "not writable" not in str(each.message)}
    draws = torch.rand(1).item(), np.random.rand(), random.random()
    return batches, error, texts, draws


def _comes_from_dataset(error):
    trace = error.__traceback__
    while trace is not None and not trace.tb_frame.f_code.co_filename.startswith("<cell"):
        trace = trace.tb_next
    return trace is not None


def assert_loads_alike(make, **options):
    """Compares an epoch of two datasets from `make`. Returns them, and torch's error if any."""
    options = {"batch_size": 4, "shuffle": "sampler" not in options} | options
    theirs, ours = make(), make()
    expected, error, texts, draws = _epoch(DataLoader(theirs, **options))
    actual, our_error, our_texts, our_draws = _epoch(
        fastcollate.optimize(DataLoader(ours, **options))
    )
    if error is None or _comes_from_dataset(error):
        assert (type(our_error), len(actual)) == (type(error), len(expected)), our_error or error
        assert str(our_error).startswith(str(error))
        assert (our_texts, our_draws) == (texts, draws)
    else:  # Our collate function takes a few things that torch's refuses, and words its own errors.
        assert len(actual) >= len(expected)
    for batch, wanted in zip(actual, expected, strict=False):
        assert_same(batch, wanted)
    return theirs, ours, error
