"""Datasets and collators, against the libraries themselves."""

import pickle
import sys
from functools import partial
from itertools import product
from types import FunctionType
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

import fastcollate
from optimized import assert_equivalent, epochs
from support import Counts, assert_same, fetch, outcome

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
ROWS = 30


@pytest.fixture
def datasets():
    return pytest.importorskip("datasets")


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def tokenizer(transformers):
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.models.WordLevel({"[UNK]": 0, "[MASK]": 1, "[PAD]": 7}, unk_token="[UNK]")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="[PAD]", mask_token="[MASK]"
    )


def records(*fields, ragged=True):
    draw = np.random.default_rng(0)

    def record(n):
        values = {
            "input_ids": draw.integers(2, 12, n).tolist(),
            "attention_mask": [1] * n,
            "token_type_ids": [1] * n,
            "special_tokens_mask": [0] * n,
            "labels": draw.integers(2, 12, n).tolist(),
            "label": n % 3,
            "score": n / 3,
            "flag": n % 2 == 0,
            "text": "é" * n,
        }
        return {field: values[field] for field in ("input_ids", *fields)}

    return [record(int(draw.integers(1, 20)) if ragged else 5) for _ in range(ROWS)]


CHANGES = {
    "plain": lambda d: d,
    "shuffle": lambda d: d.shuffle(0),
    "select": lambda d: d.select(range(5, 25)),
    "filter": lambda d: d.filter(lambda row: row["labels"][0] % 2).shuffle(1),
    "split": lambda d: d.train_test_split(0.3, seed=0)["train"],
    "torch": lambda d: d.shuffle(0).with_format("torch"),
    "numpy": lambda d: d.with_format("numpy", columns=["score", "input_ids", "flag"]),
    "chunks": lambda d: d.map(lambda row: {"label": row["labels"][0]}, writer_batch_size=4),
    "classes": lambda d: d.class_encode_column("text").with_format("torch"),
}
OWN_CODE = {
    "transform": lambda d: d.with_transform(
        lambda rows: {"x": [torch.rand(2) for _ in rows["label"]]}
    ),
    "all-columns": lambda d: d.with_format("torch", ["label"], output_all_columns=True),
    "dtype": lambda d: d.with_format("torch", ["label"], dtype=torch.int8),
    "nested": lambda d: d.map(lambda row: {"box": {"at": [[row["label"]] * 2]}}).with_format(
        "torch"
    ),
}


@pytest.mark.parametrize("change", CHANGES | OWN_CODE)
def test_dataset_gives_the_rows_and_types_that_indexing_gives(datasets, change):
    plain = datasets.Dataset.from_list(
        records("labels", "label", "score", "flag", "text", ragged=False)
    )
    dataset = (CHANGES | OWN_CODE)[change](plain)
    is_native = change in CHANGES and dataset.format["type"]  # default_collate transposes lists
    fast = assert_equivalent(DataLoader(dataset, 8, shuffle=True), native=is_native)
    assert isinstance(fast.dataset, datasets.Dataset)
    if change != "transform":
        table = fastcollate.TableDataset(dataset)
        assert_same(table[3], dataset[3])
        assert_same(fetch(table, [3, 1], list), dataset.__getitems__([3, 1]))


def test_nulls_stay_as_the_library_gives_them(datasets):
    dataset = datasets.Dataset.from_dict({"x": [1.5, None, 2], "n": [1, None, 3]})
    for each in (dataset, dataset.with_format("torch")):
        loader = DataLoader(each, batch_sampler=[[0, 2]])
        assert_equivalent(loader, native=False)
    assert fetch(fastcollate.TableDataset(dataset), [1], list) == [{"x": None, "n": None}]


@pytest.mark.parametrize("form", [None, "numpy", "torch"])
@pytest.mark.parametrize("dtype", ["float32", "int32", "bool"])
def test_empty_lists_are_as_the_library_gives_them(datasets, form, dtype):
    flat, pairs = (datasets.List(datasets.Value(dtype), length=n) for n in (-1, 2))
    features = datasets.Features(flat=flat, boxes=datasets.List(pairs))
    columns = {"flat": [[1], [], [], [0]], "boxes": [[[1, 0]], [], [], [[0, 1]]]}
    dataset = datasets.Dataset.from_dict(columns).cast(features).with_format(form)
    for rows in ([1], [0, 1], [1, 2], [3, 0]):
        assert_same(
            fetch(fastcollate.TableDataset(dataset), rows, list), dataset.__getitems__(rows)
        )


def test_wide_dataset_is_asked_for_its_columns_no_more_often(datasets, monkeypatch):
    asked = []
    for name in ("features", "column_names"):
        getter = getattr(datasets.Dataset, name).fget
        spy = property(lambda self, getter=getter: asked.append(1) or getter(self))
        monkeypatch.setattr(datasets.Dataset, name, spy)

    def count(width):
        columns = {str(n): [1.0, None if n % 2 else 2.0] for n in range(width)}
        dataset = datasets.Dataset.from_dict(columns)
        asked.clear()
        samples, times = fetch(fastcollate.TableDataset(dataset), [1], list), len(asked)
        assert samples == [dataset[1]]
        return times

    assert count(40) == count(4)


def test_later_change_of_format_is_followed(datasets):
    dataset = datasets.Dataset.from_list(records("score", ragged=False))
    loader = DataLoader(dataset, 8)
    fast = assert_equivalent(loader, native=False)
    for change in (
        partial(dataset.set_format, "torch"),
        partial(dataset.set_transform, lambda rows: {"s": rows["score"]}),
    ):
        change()
        assert_same(list(fast), list(loader))


def test_dataset_on_disk_pickles_as_its_location(datasets, tmp_path):
    datasets.Dataset.from_dict({"x": np.arange(100_000)}).save_to_disk(tmp_path)
    dataset = datasets.load_from_disk(tmp_path)
    for each in (
        fastcollate.optimize(DataLoader(dataset)).dataset,
        fastcollate.TableDataset(dataset),
    ):
        pickled = pickle.dumps(each)
        assert len(pickled) < 10_000
        assert fetch(pickle.loads(pickled), [99_999])["x"].tolist() == [99_999]


def test_saved_folder_gives_its_shards_and_not_its_caches(datasets, tmp_path):
    grids = np.arange(12, dtype=np.float32).reshape(3, 2, 2)
    features = datasets.Features(x=datasets.Array2D((2, 2), "float32"))
    datasets.Dataset.from_dict({"x": grids}, features).save_to_disk(tmp_path, num_shards=2)
    datasets.load_from_disk(tmp_path).map(lambda row: row)
    assert list(tmp_path.glob("cache-*.arrow"))
    assert_same(fastcollate.TableDataset(tmp_path)[:], {"x": torch.tensor(grids)})


class Shifting:
    def prepare_decoder_input_ids_from_labels(self, labels):
        return labels.roll(1, 1)


COLLATORS = [
    ("DataCollatorWithPadding", {}, ["attention_mask", "token_type_ids", "label", "score"]),
    ("DataCollatorWithPadding", {"pad_to_multiple_of": 8}, ["flag"]),
    (
        "DataCollatorWithPadding",
        {"padding": "max_length", "max_length": 21},
        ["special_tokens_mask"],
    ),
    ("DataCollatorForSeq2Seq", {}, ["attention_mask", "labels"]),
    ("DataCollatorForSeq2Seq", {"pad_to_multiple_of": 8, "label_pad_token_id": -1}, ["labels"]),
    ("DataCollatorForSeq2Seq", {"model": Shifting()}, ["labels"]),
    ("DataCollatorForSeq2Seq", {"padding": "max_length", "max_length": 25}, ["labels"]),
    ("DataCollatorForSeq2Seq", {}, []),
    ("DataCollatorForTokenClassification", {"pad_to_multiple_of": 4}, ["labels", "attention_mask"]),
    ("DataCollatorForLanguageModeling", {"mlm": False}, ["special_tokens_mask"]),
    ("DataCollatorWithFlattening", {}, ["attention_mask"]),
    (
        "DataCollatorWithFlattening",
        {"return_flash_attn_kwargs": True, "return_seq_idx": True},
        ["labels"],
    ),
    ("DataCollatorWithFlattening", {"return_position_ids": False, "separator_id": -1}, []),
    ("DefaultDataCollator", {}, ["label", "score", "flag", "text"]),
    ("default_data_collator", None, ["labels"]),
]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("source", ["list", "arrow", "torch", "numpy", "table", "pieces"])
@pytest.mark.parametrize(("name", "options", "fields"), COLLATORS)
def test_collators(datasets, transformers, tokenizer, name, options, fields, source, side):
    tokenizer.padding_side = side
    collator = getattr(transformers, name)
    if options is not None:
        needs_tokenizer = "tokenizer" in collator.__init__.__code__.co_varnames
        collator = collator(*[tokenizer] * needs_tokenizer, **options)
    rows = records(*fields, ragged="efault" not in name)
    arrow = datasets.Dataset.from_list(rows)
    dataset = {
        "list": rows,
        "arrow": arrow.shuffle(0),
        "torch": arrow.with_format("torch"),
        "numpy": arrow.with_format("numpy"),
        "table": fastcollate.TableDataset(rows),
        "pieces": ConcatDataset([arrow, Subset(arrow, [4, 2])]),
    }[source]
    loader = DataLoader(dataset, 8, shuffle=True, collate_fn=collator)
    expected = outcome(list, loader)
    if isinstance(expected, tuple):  # the library refuses these samples
        assert outcome(list, fastcollate.optimize(loader))[0] is expected[0]
    else:
        assert_equivalent(loader, native=source != "numpy")


def test_model_that_refuses_the_shortened_labels_of_the_check(transformers, tokenizer):
    config = transformers.MBartConfig(
        vocab_size=12, d_model=16, encoder_layers=0, decoder_layers=0, pad_token_id=7
    )
    model = transformers.MBartForConditionalGeneration(config)  # which needs one real label
    rows = [row | {"labels": [-100, -100, *row["labels"]]} for row in records("labels")]
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, model)
    assert_equivalent(DataLoader(rows, 8, collate_fn=collator))


def test_through_workers(datasets, transformers, tokenizer):
    dataset = datasets.Dataset.from_list(records("labels"))
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    for context in ("fork", "spawn"):
        options = {"num_workers": 1, "multiprocessing_context": context, "persistent_workers": True}
        assert_equivalent(DataLoader(dataset, 8, True, collate_fn=collator, **options))


def test_masking_and_subclasses_run_as_they_are(datasets, transformers, tokenizer):
    class Marking(transformers.DataCollatorWithPadding):
        def __call__(self, samples):
            return {**super().__call__(samples), "count": len(samples)}

    dataset = datasets.Dataset.from_list(records())
    for collator in (transformers.DataCollatorForLanguageModeling(tokenizer), Marking(tokenizer)):
        assert_equivalent(DataLoader(dataset, 8, collate_fn=collator), native=False)


def test_settings_are_read_for_each_batch(transformers, tokenizer):
    loader = DataLoader(records(), 8, collate_fn=transformers.DataCollatorWithPadding(tokenizer))
    fast = assert_equivalent(loader)
    tokenizer.padding_side, fast.collate_fn.pad_to_multiple_of = "left", 32
    assert_same(list(fast), list(loader))
    assert next(iter(fast))["input_ids"].shape == (8, 32)


@pytest.mark.parametrize(
    "rows",
    [
        [{"input_ids": [1], "labels": [1]}, {"input_ids": [1, 2], "labels": [1, 2]}],
        [{"input_ids": [1], "text": "a"}],
        [{"tokens": [1]}],
        [{"input_ids": []}, {"input_ids": []}],
        [{"input_ids": []}, {"input_ids": [3]}],
        [{"input_ids": [1.5]}, {"input_ids": [3, 4]}],
        [{"input_ids": [1], "label": 1}, {"input_ids": [3], "label": 0.5}],
        [{"input_ids": [1], "label": None}],
        [
            {"input_ids": [1], "attention_mask": [1, 1]},
            {"input_ids": [1, 2], "attention_mask": [1]},
        ],
    ],
)
def test_odd_samples_give_the_librarys_result_or_error(transformers, tokenizer, rows):
    for collator in every_collator(transformers, tokenizer):
        fast = fastcollate.optimize(DataLoader(rows, collate_fn=collator)).collate_fn
        assert_same(outcome(fast, [*map(dict, rows)]), outcome(collator, [*map(dict, rows)]))


def as_tensor(dtype):
    return partial(torch.tensor, dtype=dtype)


VECTORS = [list, np.array, np.int32, as_tensor(torch.int64), as_tensor(torch.int16)]
NUMBERS = [int, float, bool, np.int64, np.int32, np.float32, np.float64, np.bool_, np.array]
NUMBERS += map(as_tensor, [torch.int32, torch.float64, torch.float16, torch.bool])
LABELS = [*NUMBERS, *(lambda n, kind=kind: kind([n]) for kind in [*VECTORS, torch.Tensor])]


def every_collator(transformers, tokenizer):
    return [
        transformers.DataCollatorWithPadding(tokenizer),
        transformers.DataCollatorForSeq2Seq(tokenizer),
        transformers.DataCollatorForTokenClassification(tokenizer),
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        transformers.DataCollatorWithFlattening(),
        transformers.default_data_collator,
    ]


@pytest.mark.parametrize("key", ["label", "labels", "label_ids", "weight"])
def test_any_value_types_after_any_others_give_the_librarys_result(transformers, tokenizer, key):
    draw = np.random.default_rng(0)
    pairs = [(kind, kind) for kind in LABELS] + draw.choice(LABELS, (30, 2)).tolist()
    for collator in every_collator(transformers, tokenizer):
        fast = fastcollate.optimize(DataLoader([], collate_fn=collator)).collate_fn
        for ids, (usual, last), lengths in product(VECTORS, pairs, ([2, 2, 2], [2, 3, 1])):
            rows = [
                {"input_ids": ids([3] * length), key: kind(length)}
                for length, kind in zip(lengths, (usual, usual, last), strict=True)
            ]
            assert_same(outcome(fast, [*map(dict, rows)]), outcome(collator, [*map(dict, rows)]))


@pytest.mark.parametrize("label", [torch.tensor([0.5]), torch.tensor(0.1, dtype=torch.float64)])
def test_tensor_labels_beside_lists_stay_native(transformers, tokenizer, label):
    rows = [row | {"label": label} for row in records()]
    assert_equivalent(
        DataLoader(rows, 8, collate_fn=transformers.DataCollatorWithPadding(tokenizer))
    )


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("as_sample", [torch.from_numpy, np.asarray])
def test_pixels_have_the_strides_that_the_library_gives(transformers, as_sample, workers):
    frames = np.random.default_rng(0).random((4, 2, 5, 6, 3))
    rows = [
        {"clip": as_sample(clip.transpose(0, 3, 1, 2)), "image": as_sample(clip[0].T)}
        for clip in frames
    ]
    collator = transformers.default_data_collator
    assert_equivalent(DataLoader(rows, 2, collate_fn=collator, num_workers=workers))


def test_every_tensor_of_a_batch_can_grow(transformers, tokenizer):
    for collator in every_collator(transformers, tokenizer):
        loader = DataLoader(records("labels", ragged=False), 8, collate_fn=collator)
        for tensor in next(iter(fastcollate.optimize(loader))).values():
            assert tensor.untyped_storage().resizable()


def test_library_that_has_changed_costs_only_speed(transformers, tokenizer, monkeypatch):
    kind = transformers.DataCollatorWithPadding
    changed = FunctionType(
        (lambda self, rows: dict(self.tokenizer.pad(rows, return_tensors="pt"))).__code__,
        kind.__call__.__globals__,  # So it passes for the library's own code.
    )
    monkeypatch.setattr(kind, "__call__", changed)
    counted = Counts()
    assert_equivalent(DataLoader(records(), 8, collate_fn=kind(tokenizer)), native=False)
    assert counted.fallbacks("left to transformers") == 8


@pytest.mark.parametrize("form", [None, "numpy", "torch"])
def test_concatenation_has_the_types_of_single_rows(datasets, form):
    columns = {"x": [0.1, 0.2], "n": np.int8([1, 2]), "s": ["a", "b"]}
    one, other = (
        datasets.Dataset.from_dict(dict(items)).with_format(form)
        for items in (columns.items(), reversed(columns.items()))
    )
    for members in ([one, one], [ConcatDataset([one, other]), ConcatDataset([other, one])]):
        assert_equivalent(DataLoader(ConcatDataset(members), 8, shuffle=True), native=False)


def doubling(function):
    def patched(*arguments, **options):
        return {key: value * 2 for key, value in function(*arguments, **options).items()}

    return patched


PATCHES = {
    "__call__": lambda collator: (type(collator), "__call__"),
    "torch_call": lambda collator: (type(collator), "torch_call"),
    "own torch_call": lambda collator: (collator, "torch_call"),
    "pad": lambda collator: (type(collator.tokenizer), "pad"),
    "own pad": lambda collator: (collator.tokenizer, "pad"),
    "helper": lambda collator: (
        sys.modules[collator.__module__],
        "pad_without_fast_tokenizer_warning",
    ),
}


@pytest.mark.parametrize("patch", PATCHES)
def test_patch_after_the_first_batch_counts_while_it_lasts(transformers, tokenizer, patch):
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    loader = DataLoader(records(), 8, collate_fn=collator)
    fast, (owner, name) = assert_equivalent(loader), PATCHES[patch](collator)
    with mock.patch.object(owner, name, doubling(getattr(owner, name))):
        assert_same(list(fast), list(loader))
    counted = Counts()
    assert_same(list(fast), list(loader))
    assert counted.fallbacks("left to transformers") == 0


def test_masking_and_a_format_that_are_set_later_count(datasets, transformers, tokenizer):
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    dataset = datasets.Dataset.from_list(records("token_type_ids"))
    fast = assert_equivalent(loader := DataLoader(dataset, 8, collate_fn=collator))
    dataset.set_format("torch", ["input_ids"])
    assert_same(epochs(fast), epochs(loader))
    collator.mlm = True
    assert_same(epochs(fast), epochs(loader))


def test_model_shifts_each_batch_once_and_nothing_else(transformers, tokenizer):
    shift = mock.Mock(side_effect=lambda labels: labels.roll(1, 1))
    model = mock.Mock(prepare_decoder_input_ids_from_labels=shift)
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, model)
    batches = list(fastcollate.optimize(DataLoader(records("labels"), 8, collate_fn=collator)))
    assert shift.call_count == len(batches)


def test_bug_in_a_first_use_check_comes_through(transformers, tokenizer, monkeypatch):
    monkeypatch.setattr("fastcollate._integrations.transformers.same", lambda *_: 1 / 0)
    loader = DataLoader(records(), 8, collate_fn=transformers.DataCollatorWithPadding(tokenizer))
    with pytest.raises(ZeroDivisionError):
        list(fastcollate.optimize(loader))


@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: fastcollate.TableDataset(d.data.table)])
def test_explain_names_the_columns_that_are_not_native(datasets, wrap, capsys):
    dataset = datasets.Dataset.from_dict({"ids": [[1], [2]], "spans": [[[1, 2]], [[3, 4]]]})
    fastcollate.optimize(DataLoader(wrap(dataset), 2), explain=True)
    said = capsys.readouterr().out
    assert "  native: column 'ids'," in said
    assert "  not native: column 'spans', because" in said


def test_warm_batch_of_tokens_makes_few_calls_in_our_package(datasets, transformers, tokenizer):
    dataset = datasets.Dataset.from_list(records("attention_mask", "labels"))
    dataset = datasets.concatenate_datasets([dataset] * 4)
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    batches = iter(fastcollate.optimize(DataLoader(dataset, 16, True, collate_fn=collator)))
    next(batches), next(batches)
    calls, before = [], sys.getprofile()

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(fastcollate.__path__[0]):
            calls.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        next(batches)
    finally:
        sys.setprofile(before)
    assert 0 < len(calls) <= 30, " ".join(calls)
