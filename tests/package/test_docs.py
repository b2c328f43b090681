"""The manual's code, the docstrings' examples and the stub. Recipes are held to their originals."""

import ast
import doctest
import importlib
import inspect
import logging
import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import fastcollate
from fastcollate import _core
from optimized import epochs
from support import assert_same

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def run(page):
    names = {}
    for sample in samples_of(page):
        exec(compile(sample, page.name, "exec"), names)
    return names


@pytest.mark.parametrize("page", list(filter(samples_of, PAGES)), ids=lambda page: page.name)
def test_code_samples_pass_their_own_checks(page, tmp_path, monkeypatch, caplog):
    if page.name == "images.md":
        original("torchvision")
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.NOTSET, "fastcollate")  # which undoes a page's change to the level
    assert "torch" in run(page)


def test_cifar_recipe(tmp_path, monkeypatch):
    cifar = original("torchvision.datasets").CIFAR10
    monkeypatch.setattr(cifar, "_check_integrity", lambda _: True)
    monkeypatch.setattr(cifar, "_load_meta", lambda _: None)
    (folder := tmp_path / cifar.base_folder).mkdir()
    for name, _ in cifar.train_list:
        content = {"data": np.random.randint(0, 256, (4, 3072), np.uint8), "labels": [0, 1, 2, 3]}
        (folder / name).write_bytes(pickle.dumps(content))
    monkeypatch.chdir(tmp_path)
    fast = run(ROOT / "docs/images.md")["cifar_loader"](tmp_path)
    one_by_one = torch.utils.data.DataLoader(
        cifar(tmp_path, transform=fast.dataset.transform), 512, True
    )
    assert_same(epochs(fast), epochs(one_by_one))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / (target or page.name)
        headings = re.findall(r"^#+ (.*)", path.read_text("utf-8").lower(), re.MULTILINE)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings)]


def test_reference_has_each_public_name():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    listed = re.findall(r"^::: fastcollate\.(\w+)$", page, re.MULTILINE)
    assert sorted(listed) == sorted(fastcollate.__all__)


@pytest.mark.parametrize("name", sorted({*fastcollate.__all__} - {"CollateError"}))
def test_docstring_describes_each_argument(name):
    public = getattr(fastcollate, name)
    arguments = set(inspect.signature(public).parameters)
    if name == "DataLoader":
        arguments -= {"in_order", *inspect.signature(torch.utils.data.DataLoader).parameters}
    assert arguments <= set(re.findall(r"^ +\**(\w+): ", public.__doc__, re.MULTILINE))


def test_readme_lists_each_page():
    listed = re.findall(r"^\| \[.*\]\(docs/(.*)\) \|", PAGES[0].read_text("utf-8"), re.MULTILINE)
    assert sorted(listed) == [page.name for page in PAGES[1:]]


def test_docstring_examples():
    modules = [module for name, module in sys.modules.items() if name.startswith("fastcollate")]
    results = [doctest.testmod(module, extraglobs={"torch": torch, "np": np}) for module in modules]
    assert sum(result.attempted for result in results) > 5
    assert not any(result.failed for result in results)


def test_stub_matches_the_extension():
    def declared(body):
        functions = {n.name for n in body if isinstance(n, (ast.FunctionDef, ast.ClassDef))}
        return functions | {n.target.id for n in body if isinstance(n, ast.AnnAssign)}

    def public(names):
        return {name for name in names if not name.startswith("_")}

    stub = ast.parse(Path(_core.__file__).with_name("_core.pyi").read_text()).body
    assert public(declared(stub)) == public(vars(_core))
    for node in stub:
        if isinstance(node, ast.ClassDef):
            assert public(declared(node.body)) == public(vars(getattr(_core, node.name)))


@pytest.fixture(scope="module")
def recipes():
    return run(ROOT / "docs/recipes.md")


@pytest.fixture
def draw():
    return np.random.default_rng(0)


def original(name):
    try:
        return importlib.import_module(name)
    except (ImportError, RuntimeError):
        pytest.skip(f"needs {name}")


def test_pad_sequence_recipe(recipes, draw):
    clips = [torch.rand(length, 80) for length in draw.integers(1, 300, 16)]
    padded, _ = recipes["speech"]([(clip, 0) for clip in clips])
    assert_same(padded.data, pad_sequence(clips, batch_first=True, padding_value=-1))
    assert_same(fastcollate.pad(clips), pad_sequence(clips, batch_first=True))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_hugging_face_recipe(recipes, draw):
    transformers, tokenizers = original("transformers"), original("tokenizers")
    words = tokenizers.models.WordLevel({"[UNK]": 0, "[PAD]": 1}, unk_token="[UNK]")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="[PAD]"
    )
    samples = [
        {
            "input_ids": draw.integers(2, 99, n).tolist(),
            "attention_mask": [1] * n,
            "labels": draw.integers(2, 99, m).tolist(),
        }
        for n, m in draw.integers(1, 50, (16, 2)).tolist()
    ]
    batch = recipes["tokens"](samples)
    expected = transformers.DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=8)(samples)
    assert_same(batch, {key: expected[key] for key in batch})
    inputs = [{key: sample[key] for key in ("input_ids", "attention_mask")} for sample in samples]
    expected = transformers.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=8)(inputs)
    assert_same({key: batch[key] for key in expected}, dict(expected))


def test_detection_recipe(recipes):
    scenes = recipes["scenes"]
    assert_same(recipes["detection"](scenes), list(map(list, zip(*scenes, strict=True))))
    boxes = recipes["packed"](scenes)[1]["boxes"].data
    assert_same(boxes, torch.cat([target["boxes"] for _, target in scenes]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_detr_recipe(recipes, draw):
    transformers = original("transformers")
    images = [torch.rand(3, height, width) for height, width in draw.integers(8, 60, (6, 2))]
    processor = transformers.DetrImageProcessor(
        do_resize=False, do_rescale=False, do_normalize=False
    )
    expected = processor([image.numpy() for image in images], return_tensors="pt")
    padded, _ = recipes["detr"]([(image, {}) for image in images])
    assert_same(padded.data, expected["pixel_values"])
    assert_same(padded.mask, expected["pixel_mask"].bool())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_timm_recipe(recipes, draw):
    loaders = original("timm.data.loader")
    samples = [
        (image, i) for i, image in enumerate(draw.integers(0, 256, (8, 32, 32, 3), np.uint8))
    ]
    batch = loaders.fast_collate([(image.transpose(2, 0, 1), label) for image, label in samples])
    (expected,) = loaders.PrefetchLoader([batch], device=torch.device("cpu"))
    torch.testing.assert_close(tuple(recipes["normalised"](samples)), expected)
