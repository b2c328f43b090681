"""Pickles name no file of ours, and those from earlier releases still open."""

import copy
import dataclasses
import functools
import importlib
import io
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest
import torch

import fastcollate
import stored_objects
import stored_used
from fastcollate import Collate, Pad, _stored_names
from support import assert_same, run_python

STORED = Path(__file__).parents[1] / "stored"
QUICK = "torch", "pyarrow", "torchvision"
LIBRARIES = [
    name if name in QUICK else pytest.param(name, marks=pytest.mark.slow)
    for name in stored_used.SOURCES
]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored_used.write_files()


def stored(name):
    return pickle.loads(pickle.loads((STORED / "21f8b53-used.pickle").read_bytes())[name])


def our_names_in(value):
    """Protocol 3 is the last that writes each module and name in a single opcode."""
    opcodes = pickletools.genops(pickle.dumps(value, 3))
    names = (argument.split() for opcode, argument, _ in opcodes if opcode.name == "GLOBAL")
    return {(module, name) for module, name in names if module.startswith("fastcollate")}


def round_trip(value):
    """Returns the value after a pickle, which must name only what never moves."""
    for module, name in our_names_in(value):
        is_public = module == "fastcollate" and name in fastcollate.__all__
        assert is_public or module == "fastcollate._stored_names", f"{module}.{name}"
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("name", fastcollate.__all__)
def test_public_name_pickles_as_itself(name):
    public = getattr(fastcollate, name)
    assert our_names_in(public) == {("fastcollate", name)}
    assert stored("public")[name] is public


@pytest.mark.parametrize("name", stored_objects.collate_functions())
def test_used_collate_function_and_its_batch_name_only_public_classes(name):
    function, samples = stored_objects.collate_functions()[name]
    unused = pickle.dumps(function)
    batch = function(samples)
    assert pickle.dumps(function) == unused
    assert {module for module, _ in our_names_in((function, batch))} == {"fastcollate"}
    assert_same(round_trip(function)(samples), round_trip(batch))


@pytest.mark.parametrize("library", LIBRARIES)
def test_used_datasets_and_loaders_name_no_file(library):
    pytest.importorskip(library)
    for source in stored_used.SOURCES[library]():
        batches = stored_used.epoch(source)
        assert_same(stored_used.epoch(round_trip(source)), batches)


@pytest.mark.parametrize("library", LIBRARIES)
def test_used_datasets_and_loaders_of_21f8b53_open_and_pickle_anew(library):
    pytest.importorskip(library)
    for source, batches in stored(library):
        assert_same(stored_used.epoch(source), batches)
        assert_same(stored_used.epoch(round_trip(source)), batches)


def test_arrow_file_and_channels_name_no_file():
    feather = pytest.importorskip("pyarrow.feather")
    table = pytest.importorskip("pyarrow").table({"x": [1, 2], "box": [{"w": 1}, {"w": 2}]})
    feather.write_feather(table, "rows.arrow", "uncompressed")
    mapped = np.load("grid.npy", "r")
    for dataset in (
        fastcollate.TableDataset("rows.arrow", ["x", "box.w"]),
        fastcollate.WindowDataset({"a": mapped[:, 0], "b": mapped[:, 1]}, {"x": (["a", "b"], 0)}),
    ):
        assert_same(round_trip(dataset)[:], dataset[:])


def test_hdf5_array_names_no_file():
    with pytest.importorskip("h5py").File("grid.h5", "w") as file:
        file["x"] = stored_objects.GRID
    with pytest.importorskip("h5py").File("grid.h5") as file:
        dataset = fastcollate.ArrayDataset(file["x"])
        assert_same(round_trip(dataset)[:], dataset[:])


@pytest.mark.slow
def test_zarr_arrays_name_no_file():
    zarr = pytest.importorskip("zarr", "3")
    with zarr.storage.ZipStore("grid.zip", mode="w") as store:
        zarr.create_array(store, data=stored_objects.GRID)
    zipped = zarr.open_array(zarr.storage.ZipStore("grid.zip"), mode="r")
    dataset = fastcollate.ArrayDataset(zarr.array(stored_objects.GRID), zipped)
    assert_same(round_trip(dataset)[:], dataset[:])


def test_errors_keep_their_class_message_and_attributes():
    kinds = [fastcollate.CollateError]
    for kind in kinds:
        kinds += [each for each in kind.__subclasses__() if "fastcollate" in each.__module__]
    for error in *stored("errors"), *(kind("message") for kind in kinds):
        error.sample = 3
        copied = round_trip(error)
        assert (type(copied), copied.args, copied.sample) == (type(error), ("message",), 3)


def test_report_names_no_file():
    report, text = pickle.loads((STORED / "21f8b53.pickle").read_bytes())["report"]
    assert str(round_trip(report)) == text


@pytest.mark.parametrize(
    "old",
    [
        pytest.param(old, marks=[pytest.mark.slow] * (new in _stored_names._OPTIONAL))
        for old, new in _stored_names.OLD_NAMES.items()
    ],
)
def test_each_old_name_opens(old):
    module, _, name = f"fastcollate.{old}".rpartition(".")
    expected = _stored_names.OLD_NAMES[old]
    if expected in _stored_names._OPTIONAL:
        pytest.importorskip("pyarrow" if old.startswith("_tables") else module.split(".")[-1])
    if isinstance(expected, str):
        expected = getattr(
            fastcollate if expected in fastcollate.__all__ else _stored_names, expected
        )
    assert pickle.loads(f"c{module}\n{name}\n.".encode()) is expected


@pytest.mark.parametrize("path", sorted(STORED.glob("*.pickle")), ids=lambda path: path.stem)
def test_table_has_each_name_in_the_stored_pickles(path):
    names = set(_names_in(path.read_bytes()))
    ours = {name.removeprefix("fastcollate.") for name in names if name.startswith("fastcollate")}
    assert ours
    assert ours <= _stored_names.OLD_NAMES.keys()


def _names_in(pickled):
    """Yields the globals of a pickle of protocol 4, and of those inside it, without opening any."""
    pushed, memo = [], []
    for opcode, argument, _ in pickletools.genops(pickled):
        if opcode.name == "MEMOIZE":
            memo.append(pushed[-1])
        elif opcode.name == "STACK_GLOBAL":
            yield ".".join(pushed[-2:])
            pushed.append(None)
        elif opcode.name != "FRAME":
            pushed.append(memo[argument] if opcode.name.endswith("BINGET") else argument)
        if isinstance(argument, bytes) and argument.startswith(b"\x80\x04\x95"):
            yield from _names_in(argument)


def test_each_stored_name_of_an_optional_library_is_listed_with_its_module():
    package = Path(fastcollate.__file__).parent
    for path in *package.glob("_tables/*.py"), *package.glob("_integrations/*.py"):
        for line in path.read_text("utf-8").splitlines():
            if line.startswith("@stored_as"):
                module = _stored_names._OPTIONAL[line.split('"')[1]]
                assert importlib.util.find_spec(module, "fastcollate")


@pytest.mark.slow
def test_a_table_opens_in_a_new_process():
    table = pytest.importorskip("pyarrow").table({"x": [1, 2, 3]})
    pickled = pickle.dumps(fastcollate.TableDataset(table))
    assert run_python(f"import pickle; print(len(pickle.loads({pickled!r})))") == "3"


class Counting(Collate):
    __slots__ = ("count",)
    made = 0

    def __init__(self, value):
        super().__init__({"x": Pad(value)})
        self.count = 2
        Counting.made += 1

    @functools.cached_property
    def notes(self):
        return []


@dataclasses.dataclass(frozen=True, repr=False)
class NamedPad(Pad):
    name: str = ""


COPIERS = [copy.copy, copy.deepcopy, round_trip]


@pytest.mark.parametrize("duplicate", COPIERS)
def test_subclass_keeps_its_attributes_and_is_not_constructed_again(duplicate):
    collate = Counting(-1)
    collate.notes.append("cached")
    collate.drop_none, collate.later = True, "set later"
    made, copied = Counting.made, duplicate(collate)
    assert (Counting.made, copied.count, copied.notes) == (made, 2, ["cached"])
    assert (type(copied), copied.later) == (Counting, "set later")
    assert copied([{"x": [1]}, None, {"x": [2, 3]}])["x"].tolist() == [[1, -1], [2, 3]]
    assert duplicate(NamedPad(3, "ids", channel_dim=1)) == NamedPad(3, "ids", channel_dim=1)


@pytest.mark.parametrize("duplicate", COPIERS)
def test_copy_of_a_collate_with_edited_fields_gives_the_same_batch(duplicate):
    collate, samples = Collate({"x": Pad(-1)}), [{"x": [1]}, {"x": [2, 3]}]
    collate.fields["x"] = Pad(7)
    assert_same(duplicate(collate)(samples), collate(samples))


@pytest.mark.parametrize("duplicate", COPIERS[1:])
def test_reference_cycles_survive(duplicate):
    inner = stored_objects.Stateful(stored_objects.GRID)
    collate = Collate()
    loader = fastcollate.DataLoader(fastcollate.BatchDataset(inner), 4, collate_fn=collate)
    inner.loader = collate.loader = loader
    batches, copied = list(loader), duplicate(loader)
    assert copied.dataset.dataset.loader is copied.collate_fn.loader is copied
    assert_same(list(copied), batches)


@pytest.mark.skipif(not hasattr(torch.serialization, "safe_globals"), reason="needs torch 2.5")
def test_torch_load_takes_allowed_public_classes():
    rule = Pad(-1, with_mask=True)
    batch = rule([[1], [2, 3]])
    torch.save((Collate({"x": rule}), batch), file := io.BytesIO())
    file.seek(0)
    with torch.serialization.safe_globals([Collate, Pad, fastcollate.Padded]):
        collate, loaded = torch.load(file, weights_only=True)
    assert_same(collate([{"x": [1]}, {"x": [2, 3]}])["x"], batch)
    assert_same(loaded, batch)
