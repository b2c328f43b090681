"""A ``__getitem__`` that only rearranges what its dataset holds is evaluated once for a batch."""

import collections
import functools
import logging
import random
import types

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

import fastcollate
from fastcollate._optimize.plan import Plan
from fastcollate._user_code.whole_batch import WholeBatchReader
from optimized import assert_equivalent
from support import assert_same, run_python
from written import LENGTH, assert_loads_alike, count_evaluations, dataset_class, define


@pytest.fixture
def evaluated(monkeypatch):
    return count_evaluations(monkeypatch)


def held():
    draw = np.random.default_rng(0)
    x, y = draw.normal(size=(20, 6)), draw.integers(5, size=20)
    ids = draw.integers(100, size=(20, 5)).tolist()
    return {
        "x": x,
        "y": y,
        "t": torch.tensor(x, dtype=torch.float32),
        "u": torch.tensor(y),
        "images": draw.integers(256, size=(20, 4, 5, 3), dtype=np.uint8),
        "tokens": draw.integers(2**16, size=100, dtype=np.uint16),
        "labels": y.tolist(),
        "scores": x[:, 0].tolist(),
        "names": [f"class {each}" for each in y],
        "classes": {f"class {each}": each for each in range(5)},
        "pairs": [(row, int(label)) for row, label in zip(x, y, strict=True)],
        "records": [{"ids": row, "score": 0.5} for row in ids],
        "encodings": {"input_ids": ids, "mask": [[1, 1, 1, 0, 0]] * 20},
        "series": [x[:10], x[10:]],
        "mean": x.mean(0),
        "config": types.SimpleNamespace(width=3),
        "inner": TensorDataset(torch.tensor(x), torch.tensor(y)),
        "n": 4,
        "train": True,
        "transform": None,
        "count": 0,
    }


HELPERS = """
def features(self, index, scale=2):
    return self.t[index] * scale
@property
def width(self):
    return self.config.width
@property
def ticket(self):
    self.count += 1
    return self.count
"""

USUAL = [
    "return self.t[i], self.u[i]",
    "return self.x[i], self.y[i], i",
    "return self.t[i]",
    "return self.pairs[i]",
    "return [self.x[i, :], self.labels[i], self.scores[i], self.names[i]]",
    "return {'x': self.t[i, :-1], 'more': {'y': self.t[i][-1], 'name': self.names[i]}, 'n': 0}",
    "return torch.tensor(self.x[i], dtype=torch.float), torch.tensor(self.y[i], dtype=torch.long)",
    "return torch.tensor(self.scores[i]), torch.tensor(self.labels[i], dtype=torch.float)",
    "return torch.from_numpy(self.images[i]).permute(2, 0, 1).float() / 255",
    "return self.images[i].transpose((2, 0, 1)).astype(np.float32) / 127.5 - 1",
    "return torch.FloatTensor(self.x[i]), torch.LongTensor([self.labels[i]])",
    "return torch.Tensor(self.x[i]).unsqueeze(0), torch.as_tensor(self.y[i]).long()",
    "return self.x[i].reshape(1, -1), self.y[i].astype('f4'), np.float32(self.y[i])",
    "return self.t[i].view(2, 3).T, self.u[i].item(), int(self.y[i]), float(self.x[i, 0])",
    "return np.expand_dims(self.x[i], axis=0), self.x[i][None], self.x[i, [0, 2]]",
    "return (self.x[i] - self.mean) / (self.mean + 1e-8)",
    "return self.t[i].clone().detach().to(torch.float64), np.array(self.labels[i])",
    "return self.x[i : i + self.n], self.x[i + self.n, 0]",
    "return self.t[i : i + 6 : 2, 1:].unsqueeze(-1), self.u[i + 1 : i + 3]",
    "s = i * 8\nblock = torch.from_numpy(self.tokens[s : s + 9].astype(np.int64))\n"
    "return block[:-1], block[1:]",
    "number, start = divmod(i, 6)\nreturn torch.tensor(self.series[number][start : start + 3])",
    "item = {k: torch.tensor(v[i]) for k, v in self.encodings.items()}\n"
    "item['labels'] = torch.tensor(self.labels[i])\nreturn item",
    "item = {}\nfor key in self.encodings:\n    item[key] = self.encodings[key][i]\nreturn item",
    "x, y = self.pairs[i]\nreturn torch.from_numpy(x).float(), y",
    "record = self.records[i]\nreturn dict(ids=torch.tensor(record['ids']), s=record['score'])",
    "return self.classes[self.names[i]], f'{self.names[i]}-{i:03d}', torch.tensor(0)",
    "if torch.is_tensor(i):\n    i = i.tolist()\nx = self.x[i]\n"
    "if self.transform:\n    x = self.transform(x)\nreturn (x, self.y[i]) if self.train else x",
    "if i >= len(self):\n    raise IndexError(i)\nassert self.n is not None\nreturn self.x[i % 5]",
    "return self.features(i), self.features(i, scale=3)[: self.width]",
    "x, y = self.inner[i]\nreturn x.float(), y, i",
    "return self.x[self.y[i]], self.t[-1 - i], self.x[min(i, 7)]",
]

TRAPS = [
    "return self.t[i] + torch.randn(6), random.random(), np.random.rand()",
    "self.count += 1\nreturn self.x[i], self.count",
    "return self.x[i], self.ticket",
    "return self.x[i] if self.y[i] > 2 else -self.x[i]",
    "return self.x[i] if i % 2 else self.x[0]",
    "row = self.x[i // 2]\nrow *= 2\nreturn row",
    "row = self.t[i // 2]\nrow[0] = 7\nreturn row",
    "record = self.records[i // 2]\nrecord['score'] += 1\nreturn record",
    "self.labels.append(i)\nreturn len(self.labels)",
    "return self.x[i].mean(), self.t[i] - self.t[i].max()",
    "return self.t[i][None, :1].squeeze(), self.x[i].T, self.images[i].T",
    "return self.t[i] * self.t[i, 0].double(), self.u[i].int() + self.u[i : i + 2]",
    "return self.x[i][:, None] * self.x[i], self.t[i] * self.u[i]",
    "return torch.FloatTensor(self.labels[i]).shape",
    "return torch.tensor(self.labels[i] * 100, dtype=torch.int8)",
    "return self.images[i, 0, 0, 0] + self.images[i, 0, 0, 1]",
    "return i * 2**62 * 4 // 2**63, i * 4611686018427387904 % 7",
    "return self.x[i] / 0, self.y[i] // (i - 3)",
    "return (self.x[i] * 1e300).astype(np.float32)",
    "return self.x[i + 8 : i + 12].sum(0), len(self.x[i + 8 : i + 12])",
    "return self.x[i - 3 : i]",
    "return self.x[i + 12]",
    "return torch.tensor(self.t[i])",
    "return torch.from_numpy(self.y[i])",
    "return torch.from_numpy(self.x[i, ::-1])",
    "return self.t[i].view(2, 3).T.view(-1)",
    "return torch.from_numpy(self.images[i]).permute(2, 0, 1).unsqueeze(0)",
    "return torch.tensor([self.labels[i], self.scores[i]])",
    "unused = self.x[i * 3]\nreturn i",
    "return self.classes[self.names[i] + 's']",
    "return self.missing[i]",
    "return self.t[i].reshape(), self.x[i].reshape(5)",
    "return self.t[i, True], self.x[i, 9]",
    "return torch.tensor(self.x[i], dtype=np.float32)",
    "return self.x[i].astype(torch.float32)",
    "return self.t[i].to('cpu'), self.t[i].type(torch.FloatTensor), self.t[i].view(torch.int32)",
    "return np.array([self.x[i], self.x[i]]), torch.tensor([]), (), {}",
    "a, b = self.x[i, :2]\nreturn a, b, self.x[: i + 1].shape[0]",
    "return self.tokens[i], self.tokens[i : i + 2], self.labels[i : i + 2], self.names[i][:2]",
    "return self.x[i].shape, self.t[i].size(), self.x[i].reshape(self.x[i].shape[0], 1)",
    "return self.y[i].reshape(1), self.y[i][None], np.transpose(self.y[i]), self.u[i].flatten()",
    "return self.x[i] + [1] * 6, self.t[i] * np.float32(2), self.x[i] * np.ones(6, complex).real",
    "return self.features(i, 1, 2)",
    "return [self.x[i] for i in range(2)], i, [i for _ in 'ab']",
    "pairs = zip(self.encodings, 'ab')\nreturn [k for k, _ in pairs], [k for k, _ in pairs], i",
]


@pytest.mark.parametrize("body", USUAL)
def test_usual_spelling_is_evaluated_for_whole_batches(body, evaluated):
    kind = dataset_class(body, HELPERS)
    assert assert_loads_alike(lambda: kind(**held()))[2] is None
    assert sum(evaluated) == LENGTH


@pytest.mark.parametrize("body", TRAPS)
def test_trap_gives_what_torch_gives(body):
    kind = dataset_class(body, HELPERS)
    theirs, ours, _ = assert_loads_alike(lambda: kind(**held()))
    for name in ("x", "t", "count", "labels", "records"):
        assert_same(getattr(ours, name), getattr(theirs, name))


@pytest.mark.parametrize(
    "indices",
    [[3, -1, 0, 7], np.array([3, -1, 0, 7]), torch.tensor([3, 1, 0, 7]), list(np.arange(4))],
    ids=["list", "ndarray", "tensor", "scalars"],
)
def test_index_keeps_its_type(indices, evaluated):
    kind = dataset_class(
        "return self.x[i], self.labels[i], self.t[i + 1], i / 2, torch.is_tensor(i)"
    )
    assert_loads_alike(lambda: Subset(kind(**held()), indices))
    assert evaluated == [4] or isinstance(indices, torch.Tensor)


@pytest.mark.parametrize("index", [True, 1.0, "1", None, (1, 2), [1, 2], 2**70, 20])
def test_odd_index_goes_to_the_original(index, evaluated):
    kind = dataset_class("return self.x[i]")
    assert_loads_alike(lambda: kind(**held()), sampler=[index, index])
    assert not evaluated


def test_changes_between_epochs_are_seen(evaluated, monkeypatch):
    kind = dataset_class("x = self.t[i] * SCALE\nreturn self.transform(x) if self.transform else x")
    space, dataset = kind.__getitem__.__globals__, kind(**held())
    space["SCALE"] = 1
    loader = DataLoader(dataset, LENGTH)
    fast = fastcollate.optimize(loader)
    changes = [
        lambda: space.update(SCALE=2.5),
        lambda: dataset.t.mul_(3),
        lambda: setattr(dataset, "t", dataset.u),
        lambda: setattr(dataset, "transform", torch.sin),
        lambda: setattr(dataset, "transform", None),
        lambda: monkeypatch.setattr(torch.Tensor, "__mul__", lambda x, _: x.sum(), raising=False),
    ]
    for change in changes:
        change()
        assert_same(list(fast), list(loader))
    assert len(evaluated) == 4


def test_patched_function_is_called_for_each_sample(monkeypatch):
    loader = DataLoader(dataset_class("return torch.tensor(self.x[i])")(**held()), LENGTH)
    fast, calls = fastcollate.optimize(loader), []
    monkeypatch.setattr(torch, "tensor", lambda x: calls.append(x) or torch.from_numpy(x))
    list(fast)
    assert len(calls) == LENGTH


def test_containers_with_code_of_their_own_are_left_alone(evaluated):
    kind = dataset_class("return self.table[i]")
    _, ours, _ = assert_loads_alike(lambda: kind(table=collections.defaultdict(int)))
    assert (len(ours.table), evaluated) == (LENGTH, [])


def test_subclass_and_callable_are_followed(evaluated):
    source = """
class AsFloat:
    def __call__(self, x):
        return x.float()
class Indexed(Base):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return self.convert(x), y, index
"""
    space = define(source, Base=dataset_class("return self.u[i], self.y[i]"))
    assert_loads_alike(lambda: space["Indexed"](**held(), convert=space["AsFloat"]()))
    assert sum(evaluated) == LENGTH


@pytest.mark.parametrize(
    ("body", "is_evaluated"),
    [
        ("return self.t[i], i, self.names[i]", True),
        ("return torch.tensor(self.x[i]).float(), self.labels[i], 'other'", True),
        ("return self.t[i].double(), self.scores[i], self.names[i]", True),
        ("return [self.t[i], i, self.names[i]]", False),
        ("return torch.rand(6), i, self.names[i]", False),
    ],
)
def test_concatenation_is_evaluated_for_each_member(body, is_evaluated, evaluated):
    first, second = dataset_class("return self.t[i] + 1, i, self.names[i]"), dataset_class(body)
    assert_loads_alike(
        lambda: ConcatDataset([first(**held()), Subset(second(**held()), [5, 3, 1, -1])]),
        batch_size=16,
    )
    assert evaluated == [16] * is_evaluated


def test_own_collate_function_gets_views(evaluated):
    dataset = dataset_class("return self.x[i]")(**held())
    for rule in (list, fastcollate.Collate(default=fastcollate.Keep())):
        batch = next(iter(fastcollate.optimize(DataLoader(dataset, 4, collate_fn=rule))))
        assert np.shares_memory(batch[0], dataset.x)
    assert not evaluated


def test_rule_casts_after_the_dataset(evaluated):
    kind = dataset_class("return torch.tensor(self.x[i] * 99).long().byte(), self.t[i].half()")
    collate = fastcollate.Collate(default=fastcollate.Stack(dtype=torch.float64))
    assert_loads_alike(lambda: kind(**held()), collate_fn=collate)
    assert sum(evaluated) == LENGTH


def test_batch_shares_nothing_with_the_dataset():
    dataset = dataset_class("return self.t[i]")(**held())
    next(iter(fastcollate.optimize(DataLoader(dataset, LENGTH)))).zero_()
    assert_same(dataset.t, held()["t"])
    dataset.t.resize_(1000)  # which a NumPy view of it would have forbidden


def test_large_samples_are_gathered_but_not_computed_with(evaluated):
    images = np.ones((LENGTH, 100, 100, 3), np.uint8)
    for ending in ("", " / 255"):
        kind = dataset_class(f"return torch.from_numpy(self.x[i]).permute(2, 0, 1).float(){ending}")
        assert_loads_alike(functools.partial(kind, x=images))
        assert sum(evaluated) == LENGTH


def test_workers_give_the_same_batches():
    dataset = dataset_class(USUAL[5])(**held())
    assert_equivalent(DataLoader(dataset, 4, True, num_workers=1, multiprocessing_context="fork"))


def test_explain_names_the_line():
    def explanation(body, **options):
        return Plan(DataLoader(dataset_class(body)(**held()), 4, **options)).explanation()

    assert "native: its __getitem__ is evaluated once for each batch" in explanation(USUAL[0])
    assert "because the collate function needs samples" in explanation(USUAL[0], collate_fn=list)
    text = explanation("x = self.t[i]\nreturn x + torch.randn(6)")
    assert "it calls randn" in text
    assert ", line 4)" in text


def test_lost_batches_are_counted_and_tried_less_often(caplog, monkeypatch):
    dataset = dataset_class("return self.noise(self.t[i]) if self.noise else self.t[i]")(**held())
    dataset.noise = None
    fast, tries = fastcollate.optimize(DataLoader(dataset, 1)), []
    dataset.noise, read = torch.sin, WholeBatchReader.read
    monkeypatch.setattr(WholeBatchReader, "read", lambda *given: tries.append(1) or read(*given))
    reason = "__getitem__ run for each sample"
    before = fastcollate.stats()["fallbacks"].get(reason, 0)
    with caplog.at_level(logging.INFO, "fastcollate"):
        list(fast)
    assert fastcollate.stats()["fallbacks"][reason] == before + LENGTH
    assert "it calls sin" in caplog.text
    assert len(tries) < LENGTH / 2


@pytest.mark.slow
def test_read_only_array_warns_once_from_the_original_code(tmp_path):
    (script := tmp_path / "script.py").write_text("""
import warnings, numpy as np, torch, fastcollate
class Own:
    x = np.frombuffer(bytes(64), np.uint8).reshape(8, 8)
    def __len__(self): return 8
    def __getitem__(self, i): return torch.from_numpy(self.x[i])
with warnings.catch_warnings(record=True) as caught:
    list(fastcollate.optimize(torch.utils.data.DataLoader(Own(), 2)))
assert len(caught) == 1 and "whole_batch" not in caught[0].filename
assert fastcollate.stats()["fallbacks"] == {"__getitem__ run for each sample": 1}
print("as expected")
""")
    assert "as expected" in str(run_python(f"import runpy; runpy.run_path({str(script)!r})"))


def frames():
    pandas, values = pytest.importorskip("pandas"), held()
    numbers = pandas.DataFrame(values["x"], columns=list("abcdef")).astype({"b": np.float32})
    numbers["label"] = values["y"]
    mixed = numbers.assign(
        name=values["names"], flag=values["y"] > 2, ids=values["encodings"]["input_ids"]
    )
    shuffled = numbers.sample(frac=1, random_state=0)
    return values | {"df": numbers, "mixed": mixed, "shuffled": shuffled, "columns": ["c", "a"]}


USUAL_ON_FRAMES = [
    "row = self.df.iloc[i]\nreturn torch.tensor(row[self.columns].values), row['label'], row.b",
    "return self.df.iloc[i, :-1].values.astype(np.float32), self.df.iloc[i, -1]",
    "return self.df.iloc[i].drop('label').to_numpy(dtype='float32'), self.df.iloc[i].iloc[0]",
    "r = self.mixed.iloc[i]\nreturn r['name'], r['label'], r.flag, torch.tensor(r['ids'])",
    "return self.mixed.iloc[i][self.columns].values.astype('float32')",
    "return np.array(self.df.iloc[i, 1:]), np.asarray(self.mixed.iloc[i, :3], dtype=np.float32)",
    "return self.mixed.iloc[i][['b', 'label']].astype(float).values * 2",
    "return self.shuffled.loc[i, 'a'], self.shuffled['label'][i], self.shuffled.label.iloc[i]",
    "return self.shuffled.loc[i, self.columns].values * 1, self.shuffled.at[i, 'b']",
    "return self.df['a'].values[i], self.df.values[i, 1], self.mixed['name'][i]",
    "return torch.tensor(self.df.iloc[i : i + 3].values), self.classes[self.mixed.iloc[i, 7]]",
]


@pytest.mark.parametrize("body", USUAL_ON_FRAMES)
def test_usual_spelling_on_a_dataframe_is_evaluated(body, evaluated):
    kind = dataset_class(body)
    assert assert_loads_alike(lambda: kind(**frames()))[2] is None
    assert sum(evaluated) == LENGTH


@pytest.mark.parametrize(
    "body",
    [
        "return self.df.iloc[i][0]",
        "return torch.tensor(self.df.iloc[i])",
        "return torch.tensor(self.mixed.iloc[i][self.columns].values)",
        "return self.mixed.iloc[i].values.astype(float)",
        "return self.mixed.iloc[i].name",
        "return self.shuffled.iloc[:15].loc[i, 'a']",
        "return self.df.loc[i : i + 2].values",
        "return self.df.loc[i - 1, 'a']",
        "return self.df.iloc[i, [1, 6]].values, self.df.iloc[i, 6:].values",
        "return torch.tensor(self.df.iloc[i, [3, 2]].values), self.df.iloc[i, 1:2].values",
        "return torch.tensor(self.df.iloc[::-1, 2:4].iloc[i : i + 2].values)",
        "return self.df.iloc[i].astype(int).values",
        "return self.df.iat[i, 'a']",
    ],
)
def test_trap_on_a_dataframe_gives_what_torch_gives(body):
    kind = dataset_class(body)
    assert_loads_alike(lambda: kind(**frames()))


@pytest.mark.parametrize("spelling", ["torch.tensor(v[i])", "v[i]", "np.array(v[i])"])
def test_ragged_encodings_are_padded_by_a_replaced_collator(spelling, evaluated):
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    model = tokenizers.models.WordLevel({"pad": 0, "a": 1, "b": 2}, "pad")
    (backend := tokenizers.Tokenizer(model)).pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="pad")
    encodings = tokenizer(["a b " * (1 + number % 5) for number in range(LENGTH)])
    body = f"item = {{k: {spelling} for k, v in self.encodings.items()}}\n"
    body += "item['labels'] = len(self.encodings.input_ids[i]) + self.encodings['input_ids'][i][0]"
    dataset = dataset_class(body + "\nreturn item")(encodings=encodings)
    collator = transformers.DataCollatorWithPadding(tokenizer)
    assert_equivalent(DataLoader(dataset, 4, True, collate_fn=collator))
    assert sum(evaluated) == 2 * LENGTH


def npy_files(folder):
    for number, row in enumerate(held()["x"]):
        np.save(folder / f"{number}.npy", row.reshape(2, 3))
    return {"root": folder, "text": str(folder), "names": [f"{n}.npy" for n in range(LENGTH)]}


@pytest.mark.parametrize(
    "path",
    [
        "self.root / self.names[i]",
        "os.path.join(self.text, self.names[i])",
        "f'{self.text}/{i}.npy'",
        "self.text + '/' + str(i) + '.npy'",
    ],
)
def test_npy_file_for_each_sample_is_evaluated(path, tmp_path, evaluated):
    kind = dataset_class(f"return torch.from_numpy(np.load({path})).float()")
    assert_loads_alike(functools.partial(kind, **npy_files(tmp_path)))
    assert sum(evaluated) == LENGTH


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: np.save(path, np.ones((2, 3), np.int64)),
        lambda path: np.save(path, np.arange(6.0).reshape(3, 2).T),
    ],
    ids=["missing", "cut short", "other dtype", "column-major"],
)
def test_odd_npy_file_goes_to_the_original(spoil, tmp_path, evaluated):
    kind, files = dataset_class("return np.load(self.root / self.names[i])"), npy_files(tmp_path)
    spoil(tmp_path / "5.npy")
    assert_loads_alike(functools.partial(kind, **files), shuffle=False)
    assert 0 < sum(evaluated) < LENGTH


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}], ids=["contiguous", "chunked"])
def test_hdf5_rows_are_evaluated_until_the_file_is_closed(options, mode, tmp_path, evaluated):
    h5py, path = pytest.importorskip("h5py"), tmp_path / "rows.h5"
    with h5py.File(path, "w") as file:
        for name in "xy":
            file.create_dataset(name, data=held()[name], **options)
    kind = dataset_class("return torch.from_numpy(self.x[i, :]).float(), self.file['y'][-1 - i]")
    with h5py.File(path, mode) as file:
        make = functools.partial(kind, file=file, x=file["x"])
        assert_loads_alike(make)
    assert assert_loads_alike(make)[2] is not None
    assert sum(evaluated) == LENGTH
    h5py.File(path, "w").close()  # No lock is left.


DTYPES = "bool uint8 int8 int16 int32 int64 float16 float32 float32 float64 float64"
TORCH_DTYPES = [f"torch.{name}" for name in [*DTYPES.split(), "bfloat16"]]
INDICES = [
    *["i"] * 8,
    *("i + 1", "-i", "i % 3", "i * 2", "i : i + 3", "i : i + 5 : 2", "i + 4 : i + 7", "i - 1 : i"),
    *("i, 0", "i, ...", "i, :", "i, None", "i : i + 2, -1", "i, 1:", "i, [0]", "int(i)"),
]
OPERANDS = (
    "2",
    "255",
    "-1",
    "0",
    "0.1",
    "1e38",
    "300",
    "2**40",
    "True",
    "self.k",
    "self.c",
    "w",
    "i",
)
ON_ANYTHING = [
    *("torch.tensor(v)", "torch.tensor(v, dtype={t})", "torch.as_tensor(v, dtype={t})"),
    *("torch.as_tensor(v)", "torch.tensor([v])", "torch.tensor([v, v], dtype={t})"),
    *("torch.FloatTensor([v])", "torch.LongTensor([v])", "np.array(v)", "np.asarray(v, '{n}')"),
    *("np.array([v], dtype='{n}')", "np.float32(v)", "np.int64(v)", "int(v)", "float(v)"),
    *("v {o} {x}", "v {o} {x}", "v {o} {x}", "{x} {o} v", "v if self.train else w"),
]
ON_ARRAYS = [
    *("v[0]", "v[..., -1]", "v[None]", "v[:, None]", "v[1:]", "v[::2]", "v[::-1]", "v[...]", "v.T"),
    *("v.reshape(-1)", "v.reshape(1, -1, 1)", "v.squeeze()", "v.squeeze(0)", "v.flatten()"),
    *("v.item()", "v.tolist()", "v.sum()", "v[:, [0, 0]]", "v.transpose(1, 0)", "v * len(v)"),
]
ON_NDARRAYS = [
    *("v.astype('{n}')", "v.astype('{n}')", "torch.from_numpy(v)", "torch.from_numpy(v)"),
    *("v.copy()", "np.expand_dims(v, -1)", "v.transpose(2, 0, 1)", "v + np.random.rand()"),
    *("torch.Tensor(v[None])", "torch.LongTensor(v[None])", "torch.FloatTensor(v[None])"),
]
ON_TENSORS = [
    *("v.float()", "v.long()", "v.to({t})", "v.type({t})", "v.bool()", "v.half()", "v.clone()"),
    *("v.unsqueeze(0)", "v.unsqueeze(-1)", "v.view(-1)", "v.permute(2, 0, 1)", "v.contiguous()"),
    *("v.mul_(2)", "v + torch.rand(1)", "v.permute(3, 0, 1, 2)", "torch.FloatTensor(v[None])"),
]


def random_store(seed):
    """Returns 16 rows of some dtype, shape and strides, in some container."""
    draw, numbers = random.Random(seed), np.random.default_rng(seed)
    shape = 16, *(draw.choice([1, 2, 3, 3, 17]) for _ in range(draw.choice([0, 0, 1, 1, 2, 3, 4])))
    scale = draw.choice([1, 50, 50, 1e4, 1e18])
    with np.errstate(all="ignore"):
        array = (numbers.normal(size=shape) * scale).astype(draw.choice(DTYPES.split()))
    if array.dtype.kind == "f" and draw.random() < 0.2:
        array.flat[::7] = draw.choice([np.nan, np.inf, -0.0])
    layouts = [
        *[array] * 3,
        np.asfortranarray(array),
        array.repeat(2, -1)[..., ::2],
        np.moveaxis(
            np.ascontiguousarray(np.moveaxis(array, min(2, array.ndim - 1), -1)),
            -1,
            min(2, array.ndim - 1),
        ),
    ]
    array = draw.choice(layouts)
    tensor = torch.from_numpy(array)
    return draw.choice([array, array, array, tensor, tensor, array.tolist(), [*array], [*tensor]])


def random_dataset(kind, seed):
    draw = random.Random(seed)
    constant = draw.choice([np.float32(1.5), np.float64(3), np.int64(2), 7])
    vector = draw.choice([np.ones(3, np.float32), torch.ones(3), torch.tensor(2.0).double()])
    stores = {"a": random_store(2 * seed), "b": random_store(2 * seed + draw.randrange(2))}
    return kind(**stores, k=constant, c=vector, train=draw.random() < 0.8)


def random_body(seed):
    """Chains operations, most of which suit the value that the first sample has by then."""
    draw = random.Random(seed)
    lines = ["w = self.b[i]", "v = self.a[i]"]
    space = {"np": np, "torch": torch, "i": 1, "self": random_dataset(types.SimpleNamespace, seed)}
    exec("\n".join(lines), space)
    for step in range(draw.randrange(2, 9)):
        value, choices = space["v"], ON_ANYTHING
        if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
            own = ON_TENSORS if isinstance(value, torch.Tensor) else ON_NDARRAYS
            choices = draw.choice([ON_ANYTHING, ON_ARRAYS, own])
        line = "v = " + draw.choice(choices).format(
            t=draw.choice(TORCH_DTYPES),
            n=draw.choice(DTYPES.split()),
            o=draw.choice(["+", "-", "*", "/", "/", "//", "%"]),
            x=draw.choice(OPERANDS).replace("2**40", "0.5" if type(value) is list else str(2**40)),
        )
        line = line if step else f"v = self.a[{draw.choice(INDICES)}]"
        if "*" in line and list in (type(value), type(space["w"])):
            continue  # which would repeat the list
        try:
            exec(line, space)
        except Exception:
            if draw.random() < 0.9:
                continue
        lines.append(line)
    return "\n".join([*lines, draw.choice(["return v", "return v, w", "return {'v': v, 'i': i}"])])


def check_generated(seed):
    body = random_body(seed)
    kind = dataset_class(body)
    indices = [range(LENGTH), range(LENGTH), np.arange(LENGTH), torch.arange(LENGTH)][seed % 4]
    try:
        theirs, ours, error = assert_loads_alike(
            lambda: Subset(random_dataset(kind, seed), indices), batch_size=[6, 11][seed % 5 == 0]
        )
        if error is None and "mul_" in body:
            np.testing.assert_equal(*(list(map(np.asarray, s.dataset.a)) for s in (ours, theirs)))
    except AssertionError as failure:
        raise AssertionError(f"seed {seed}:\n{body}") from failure


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("first", range(0, 400, 100))
def test_generated_function_gives_what_torch_gives(first, evaluated):
    for seed in range(first, first + 100):
        check_generated(seed)
    assert len(evaluated) > 30  # of 200 batches
