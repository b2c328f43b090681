"""What programs and pickles from the releases at commits 968c609 and 21f8b53 rely on."""

import inspect
import pickle
from pathlib import Path

import numpy as np
import pytest

import fastcollate
import stored_objects
from support import assert_same, run_python

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(params=["968c609", "21f8b53"])
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("grid.npy", stored_objects.GRID)
    return pickle.loads((STORED / f"{request.param}.pickle").read_bytes())


@pytest.mark.parametrize("name", stored_objects.collate_functions())
def test_stored_collate_function_gives_the_stored_batch(stored, name):
    fresh, samples = stored_objects.collate_functions()[name]
    assert repr(stored["functions"][name]) == repr(fresh)
    assert_same(stored["functions"][name](samples), stored["batches"][name])


def test_stored_datasets_load(stored):
    for name, fresh in stored_objects.datasets(stored_objects.GRID).items():
        assert_same(list(fastcollate.DataLoader(stored["datasets"][name], 6)), [fresh[:]])
    wrapped = stored["datasets"]["BatchDataset"]
    assert (wrapped.threads, wrapped.state_dict()) == (2, {"epoch": 3})


def test_stored_loaders_iterate(stored):
    for name, fresh in stored_objects.loaders().items():
        assert_same(list(stored["loaders"][name]), list(fresh))


@pytest.mark.parametrize("stored", ["21f8b53"], indirect=True)
@pytest.mark.parametrize(
    "library", ["torch", "pyarrow", "torchvision", pytest.param("datasets", marks=pytest.mark.slow)]
)
def test_stored_tables_windows_and_used_loaders_give_the_stored_batches(stored, library):
    pytest.importorskip(library)
    sources = [each for needed, *each in stored["sources"].values() if needed == library]
    assert sources
    for pickled, batches in sources:
        assert_same(stored_objects.epoch(pickle.loads(pickled)), batches)


def test_stored_report_and_error(stored):
    report, text = stored["report"]
    assert str(report) == text
    assert isinstance(stored["error"], fastcollate.CollateError)


@pytest.mark.slow
def test_an_old_name_opens_before_fastcollate_is_imported():
    code = r"import pickle; print(pickle.loads(b'cfastcollate._loader.api\nDataLoader\n.'))"
    assert run_python(code) == str(fastcollate.DataLoader)


# Positional arguments, then those after a "*" in any order.
RELEASED = {
    "ArrayDataset": "arrays * named_arrays",
    "BatchDataset": "dataset * threads",
    "Collate": "fields * default drop_none pin_memory threads",
    "Concat": "* with_offsets",
    "DataLoader": "dataset batch_size shuffle sampler batch_sampler num_workers collate_fn "
    "pin_memory drop_last timeout worker_init_fn multiprocessing_context generator * "
    "prefetch_factor persistent_workers pin_memory_device in_order worker_method split_batches "
    "device",
    "Keep": "*",
    "Packed": "data offsets *",
    "Pad": "value * side multiple_of length dims dtype with_mask",
    "Padded": "data mask lengths *",
    "RowDataset": "like * zero check",
    "Stack": "* dtype permute scale mean std memory_format",
    "configure": "* threads memory_limit",
    "empty_cache": "*",
    "pad": "samples *",
    "stack": "samples * out",
    "stats": "*",
    "tune": "loader * seconds memory_limit allow_threads",
}


@pytest.mark.parametrize("name", RELEASED)
def test_released_arguments_are_still_taken(name):
    assert name in fastcollate.__all__
    arguments = list(inspect.signature(getattr(fastcollate, name)).parameters)
    positional, keywords = (part.split() for part in RELEASED[name].split("*"))
    assert arguments[: len(positional)] == positional
    assert set(keywords) <= set(arguments)
