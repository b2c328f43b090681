"""Datasets that open images in their own ``__getitem__``, against torch's loader."""

import functools
import gc
import importlib.util
import io
import linecache
import os
import pickle
import random
import re
import sys
import textwrap
import traceback
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

import fastcollate
from fastcollate._images.deferred import ONE_BY_ONE
from pictures import (
    described,
    encoded,
    needs_torchvision,
    noise,
    picture,
    seeded,
    to_floats,
    torchvision,
    training,
    v1,
    v2,
)
from support import Counts

pytestmark = needs_torchvision
COUNT = 6
NAMES = {
    **{each.__name__.split(".")[-1]: each for each in (Image, ImageDraw, ImageFilter, ImageOps)},
    "ImageEnhance": ImageEnhance,
    "io": io,
    "os": os,
    "random": random,
    "np": np,
    "torch": torch,
    "Path": Path,
    "Dataset": Dataset,
    "v1": v1,
    "v2": v2,
    "torchvision": torchvision,
    "TF": v1 and v1.functional,
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images") / "a"
    folder.mkdir()
    for number in range(COUNT):
        image = picture(60 + number, 70, number)
        (folder / f"{number}.jpg").write_bytes(
            encoded(image.convert("L") if number == 2 else image)
        )
        (folder.parent / f"{number}.png").write_bytes(encoded(image.convert("L"), "PNG"))
    return folder


def compiled(source):
    """Runs the source as a notebook's cell would, and returns its names."""
    name, space = f"<cell {hash(source)}>", {**NAMES, "__name__": "cell"}
    linecache.cache[name] = len(source), None, source.splitlines(True), name
    exec(compile(source, name, "exec"), space)
    return space


def dataset_with(body, root, transform=None, extra=""):
    """Returns a maker of datasets whose ``__getitem__`` has that body."""
    body = textwrap.indent(textwrap.dedent(body).strip(), " " * 8)
    source = f"""{textwrap.dedent(extra)}
class Mine(Dataset):
    def __len__(self):
        return {COUNT}

    def __getitem__(self, i):
        path = self.paths[i]
{body}
"""
    kind = compiled(source)["Mine"]

    def make():
        dataset = kind()
        dataset.paths = [str(root / f"{number}.jpg") for number in range(COUNT)]
        dataset.transform, dataset.log = transform or training(), []
        dataset.array = noise(COUNT * 40, 50).reshape(COUNT, 40, 50, 3)
        return dataset

    return make


def outcome(make, wrap, **options):
    def load(loader):
        try:
            return list(loader)
        except (RuntimeError, TypeError):
            if "collate_fn" in options:
                raise
            return "We word the errors of collating in our own way."

    dataset = make()
    loader = wrap(DataLoader(dataset, 3, **options))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "fastcollate: starting workers")  # on a busy machine
        epochs = [described(seeded(load, loader, seed=seed)) for seed in range(2)]
    said = {str(each.message) for each in caught if each.category is not ResourceWarning}
    return epochs, described(getattr(dataset, "log", None)), said


def assert_alike(make, **options):
    for collate in ({}, {"collate_fn": described}):
        theirs = outcome(make, lambda loader: loader, **options | collate)
        assert outcome(make, fastcollate.optimize, **options | collate) == theirs
    return theirs


def assert_is_fast(make):
    """Once a transform has been seen, Pillow decodes nothing and every recipe waits."""
    assert isinstance(assert_alike(make)[0][0][1][0][1][0], tuple), "it must not merely fail alike"
    fast = fastcollate.optimize(DataLoader(make(), 3))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ResourceWarning)
        list(fast)
        counted = Counts()
        with mock.patch.object(Image, "_getdecoder", wraps=Image._getdecoder) as decoders:
            list(fast)
    assert not counted.fallbacks(ONE_BY_ONE)
    if fastcollate._core.jpeg_decoder():
        assert "jpeg" not in [call.args[1] for call in decoders.call_args_list]


OPENINGS = {
    "chained": "image = Image.open(path).convert('RGB')",
    "joined": "image = Image.open(os.path.join(Path(path).parent, f'{i}.jpg')).convert('RGB')",
    "pathlib": "image = Image.open(Path(path).parent / f'{i}.jpg')\nimage = image.convert('RGB')",
    "with": "with Image.open(path) as opened:\n    image = opened.convert('RGB')",
    "file": "with open(path, 'rb') as file:\n    image = Image.open(file).convert('RGB')",
    "bytes": "image = Image.open(io.BytesIO(Path(path).read_bytes())).convert('RGB')",
    "loader": "image = torchvision.datasets.folder.default_loader(path)",
    "helper": "image = load(path)",
    "try": "try:\n    image = load(path)\nexcept OSError:\n    return None\nself.log.append(i)",
    "mode": "image = Image.open(path)\nif image.mode != 'RGB':\n    image = image.convert('RGB')",
    "array": "image = Image.fromarray(self.array[i])",
    "bands": "image = Image.open(path)\nif len(image.getbands()) < 3: image = image.convert('RGB')",
    "upright": "image = ImageOps.exif_transpose(Image.open(path)).convert('RGB')",
}
EDITS = {
    "size": "width, height = image.size\nimage = image.crop((1, 2, width - 3, height))",
    "methods": "image = image.resize((50, 40)).rotate(random.random() * 20)",
    "blur": "image = image.filter(ImageFilter.GaussianBlur(radius=random.uniform(0.1, 2)))",
    "ops": "if random.random() < 0.7:\n    image = ImageOps.solarize(ImageOps.posterize(image, 5))",
    "functional": "image = TF.adjust_gamma(TF.hflip(image), 0.8) if image is not None else None",
    "isinstance": "assert isinstance(image, Image.Image)",
    "flips": "image = ImageOps.flip(ImageOps.mirror(ImageOps.grayscale(image))).convert('RGB')",
    "borders": "image = ImageOps.contain(ImageOps.crop(image, 2), (50, 50))",
    "exif": "image = ImageOps.exif_transpose(image)",
    "enhance": "image = ImageEnhance.Color(image).enhance(random.uniform(0.5, 1.5))",
    "enhancer": "contrast = ImageEnhance.Contrast(image)\nimage = contrast.enhance(factor=1.3)",
    "box": "image = image.crop([0.5, np.float32(1.5), np.int64(30), np.float64(i + 20.5)])",
    "fresh step": "image = v1.ColorJitter(0.3, 0.3)(image)",
}
ENDINGS = {
    "tuple": "return self.transform(image), i",
    "guarded": "if self.transform:\n    image = self.transform(image)\nreturn image, path",
    "dict": "sample = {'label': i}\nsample['image'] = self.transform(image)\nreturn sample",
    "arithmetic": "return 1 - self.transform(image).float() * 2, TF.to_tensor(image).size(0) + 1",
    "scaled": "return (TF.pil_to_tensor(image.resize((9, 9))).float() / 255 - 0.5) / 0.3",
    "measured": "x = self.transform(image)\nreturn x, x.dim(), x.size(-1), str(x.dtype)",
    "built": "return dict(views=tuple([self.transform(image), self.transform(image)]), label=i)",
    "fresh steps": "return v1.Normalize([1], [2])(v1.ToTensor()(image.resize((9, 9))))",
    "views": "return [self.transform(image) for _ in range(3)], torch.tensor(i)",
    "append": "views = []\nfor _ in 'ab':\n    views.append(self.transform(image))\nreturn views",
    "functional": "x = TF.to_tensor(TF.resize(image, (9, 9)))\nreturn TF.normalize(x, [1], [2])",
}
HELPERS = """
def load(path):
    with open(path, 'rb') as file:
        return Image.open(file).convert('RGB')

def draw(image):
    ImageDraw.Draw(image).rectangle((2, 2, 30, 30), fill='red')
    return image
"""
# Each may stand between an opening and an ending.
TRAPS = {
    "draws on it": "draw(image)",
    "draws on an alias": "other = image\nfirst = image.copy()\ndraw(other)\nself.log.append(first)",
    "draws in a step": "v1.Compose([v1.RandomHorizontalFlip(), draw])(image)",
    "draws in an argument": "image = image.crop((0, 0, 50, draw(image).height))",
    "draws on an enhancer's": "e = ImageEnhance.Color(image)\ndraw(image)\nimage = e.enhance(2)",
    "keeps an enhancer": "self.log.append(vars(ImageEnhance.Sharpness(image))['image'] is image)",
    "turns in place": "self.log.append(ImageOps.exif_transpose(image, in_place=True))",
    "sets a turn": "image.getexif()[274] = 6\nimage = ImageOps.exif_transpose(image)",
    "type": "self.log.append((type(image), image.__class__, getattr(image, 'format', 0)))",
    "keeps it": "self.log.append(image)",
    "keeps a list": "held = [image, (image,)]\nself.log.append(held)\nassert held[0] is held[1][0]",
    "keeps a result": "self.log.append(self.transform(image))",
    "closure": "self.log.append((lambda: image)())",
    "generator": "self.log.append(sum(each.size[0] for each in [image]))",
    "array": "image = Image.fromarray(np.array(image)[::-1])",
    "thumbnail": "image.thumbnail((20, 20))",
    "info": "image.info['seen'] = i\nself.log.append(dict(image.resize((3, 3)).info))",
    "edits a result": "x = self.transform(image)\ny = x\nx *= 2\ny[0] = 1\nself.log.append(x)",
    "view": "x = TF.to_tensor(image)\ny = TF.crop(x, 0, 0, 5, 5)\nx += 1\nself.log.append(y)",
    "in place": "x = TF.to_tensor(image)\nTF.normalize(x, [1], [2], True)\nself.log.append(x)",
    "floats": "x = TF.to_tensor(image)\ny, z = x.float(), x * 1\nx += 1\nself.log += y, z",
    "wraps": "self.log.append(2 / (TF.pil_to_tensor(image) * 3 - 200))",
    "overflows": "if i == 4:\n    TF.to_tensor(image) * 1000000000000000000000000",
    "multiplies": "self.log.append([image] * 2)\nif i == 4:\n    image * 2",
    "copies": "a = [image]\nb = list(a)\nb.append(draw(b[0]))\nself.log += a, b, dict(a=a)",
    "rewinds": "state = torch.get_rng_state()\nself.transform(image)\ntorch.set_rng_state(state)",
    "edits the step": "self.transform.transforms[1].p = i % 2",
    "edits the array": "self.array[i] += 1",
    "unpacks": "red, *_ = TF.to_tensor(image)\nself.log.append(red)",
    "slices": "held = [image, image]\nself.log.append(held[:1])",
    "shared dict": "shared = {}\nself.log.append(shared)\nshared[0] = image",
    "raises": "if i == 4:\n    image.crop((5, 5, 1, 1))",
    "uses it closed": "with Image.open(path) as x:\n    x.convert('L')\nself.log.append(x)",
    "never read": "with Image.open(path) as late:\n    pass\nif i == 4:\n    late.convert('L')",
    "matches": "match image:\n    case Image.Image(size=size):\n        self.log.append(size)",
    "formats": "self.log.append(f'{[image]}'[:20])",
    "locals": "self.log.append(type(locals()['image']))",
}
LAST_TRAPS = {
    "itself": "return self.transform(image), np.array(image).mean()",
    "twice": "x = self.transform(image)\nreturn x, x",
    "stacked": "return torch.stack([self.transform(image), self.transform(image)])",
    "sometimes": "return self.transform(image) if i % 3 else torch.zeros(3, 24, 24)",
    "ragged": "return TF.to_tensor(image)",
    "pil": "return image, i",
}


@pytest.mark.parametrize("name", OPENINGS)
def test_usual_openings_are_fast(root, name):
    assert_is_fast(dataset_with(f"{OPENINGS[name]}\n{ENDINGS['tuple']}", root, extra=HELPERS))


@pytest.mark.parametrize("part", [*EDITS.values(), *ENDINGS.values()], ids=[*EDITS, *ENDINGS])
def test_usual_edits_and_endings_are_fast(root, part):
    assert_is_fast(dataset_with(f"{OPENINGS['chained']}\n{part}\n{ENDINGS['tuple']}", root))


@pytest.mark.parametrize("opening", ["chained", "mode"])
@pytest.mark.parametrize("trap", [*TRAPS.values(), *LAST_TRAPS.values()], ids=[*TRAPS, *LAST_TRAPS])
def test_traps(root, opening, trap):
    body = f"{OPENINGS[opening]}\n{trap}\n{ENDINGS['tuple']}"
    assert_alike(lambda: dataset_with(body, root, extra=HELPERS)())


@settings(max_examples=80)
@given(st.data())
def test_generated_methods(root, data):
    def some(*tables):
        return st.sampled_from([each for table in tables for each in table.values()])

    middle = data.draw(st.lists(some(EDITS, TRAPS), max_size=3))
    parts = data.draw(some(OPENINGS)), *middle, data.draw(some(ENDINGS, LAST_TRAPS))
    version = data.draw(st.sampled_from([v1, v2]))
    assert_alike(lambda: dataset_with("\n".join(parts), root, training(version), HELPERS)())


@pytest.mark.parametrize("opening", ["chained", "mode", "upright"])
def test_exif_orientation_is_applied(root, tmp_path, opening):
    for number, orientation in enumerate([1, 2, 3, 6, 8, 0]):
        (exif := Image.Exif())[274] = orientation
        (tmp_path / f"{number}.jpg").write_bytes(encoded(picture(40, 50), exif=exif))
    body = f"{OPENINGS[opening]}\n{EDITS['exif']}\nreturn self.transform(image), image"
    assert_alike(dataset_with(body, tmp_path))


def test_damaged_and_missing_files_are_caught_by_the_users_try(root, tmp_path):
    whole = (root / "0.jpg").read_bytes()
    for number, contents in enumerate([whole, whole[:900], b"", whole[:-2], b"text"]):
        (tmp_path / f"{number}.jpg").write_bytes(contents)
    for opening in "chained", "with", "loader":
        body = textwrap.indent(OPENINGS[opening], "    ")
        body = f"try:\n{body}\nexcept OSError as error:\n    self.log.append(type(error))\n"
        body += "    return self[0]\nreturn self.transform(image)"
        assert assert_alike(dataset_with(body, tmp_path))[1][1]


@pytest.mark.parametrize("opening", ["chained", "pathlib", "loader"])
def test_file_that_is_rewritten_for_each_sample(root, tmp_path, opening):
    body = f"""
contents, path, i = Path(path).read_bytes(), {str(tmp_path / "0.jpg")!r}, 0
Path(path).write_bytes(contents)
{OPENINGS[opening]}
os.remove(path)
return self.transform(image)"""
    assert_is_fast(dataset_with(body, root))


class Wrapper(Dataset):
    def __init__(self, inner, transform):
        self.inner, self.__transform = inner, transform

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        image, label = self.inner[index]
        return self.__transform(image), label


class Preset:
    def __init__(self):
        self.steps = training(v2)

    def __call__(self, image):
        return self.steps(image)


class Blur(torch.nn.Module):
    def forward(self, image):
        return image.filter(ImageFilter.GaussianBlur(random.random()))


def folders(root):
    folder = functools.partial(torchvision.datasets.ImageFolder, root.parent)

    class WithPaths(torchvision.datasets.ImageFolder):
        def __getitem__(self, index):
            return (*super().__getitem__(index), self.samples[index][0])

    own = v1.Compose(
        [v1.Lambda(lambda image: image.convert("RGB")), Blur(), lambda x: x, training()]
    )
    sequential = torch.nn.Sequential(*training(v2).transforms)
    lambdas = v2.Compose(
        [
            v2.Lambda(lambda image: image.rotate(random.random()), Image.Image),
            v2.Lambda(lambda tensor: tensor.neg(), torch.Tensor),
            training(v2),
            v2.Lambda(lambda tensor: tensor),
        ]
    )
    return {
        "sequential": lambda: Wrapper(folder(), sequential),
        "lambdas": lambda: folder(lambdas),
        "signed": lambda: folder(v1.Compose([training(), v1.Lambda(lambda x: x * 2 - 1)])),
        "wrapper": lambda: Wrapper(Subset(folder(), [5, 0, 2, 1]), training()),
        "subclass": lambda: WithPaths(root.parent, training()),
        "loader": lambda: folder(training(), loader=lambda path: Image.open(path).convert("RGB")),
        "preset": lambda: folder(Preset()),
        "own steps": lambda: folder(own),
        "views": lambda: Wrapper(folder(), lambda x: [own(x), own(x)]),
        "views in a folder": lambda: folder(lambda x: [own(x), own(x)]),
        "joined": lambda: ConcatDataset([folder(training()), Wrapper(folder(), Preset())]),
    }


@pytest.mark.parametrize(
    "name",
    [
        "wrapper",
        "subclass",
        "loader",
        "preset",
        "own steps",
        "views",
        "views in a folder",
        "joined",
        "sequential",
        "lambdas",
        "signed",
    ],
)
def test_datasets_and_callables_around_others_are_fast(root, name):
    assert_is_fast(folders(root)[name])


@pytest.mark.parametrize(
    "edit",
    [
        lambda steps: steps.append(v2.RandomVerticalFlip()),
        lambda steps: steps.register_forward_hook(lambda module, inputs, output: -output),
        lambda steps: setattr(steps[0], "lambd", ImageOps.invert),
        lambda steps: setattr(steps[0], "types", (torch.Tensor,)),
    ],
)
def test_edit_of_a_sequential_or_a_lambda_counts(root, edit):
    steps = torch.nn.Sequential(v2.Lambda(ImageOps.mirror), training(v2))
    loader = DataLoader(torchvision.datasets.ImageFolder(root.parent, steps), 3)
    list(fast := fastcollate.optimize(loader))
    edit(steps)
    assert described(seeded(list, fast)) == described(seeded(list, loader))


def test_timms_dataset_is_fast(root):
    timm = pytest.importorskip("timm")
    transform = timm.data.create_transform(24, is_training=True, auto_augment="rand-m9")
    assert_is_fast(
        lambda: timm.data.ImageDataset(
            str(root.parent),
            transform=transform,
            input_img_mode="RGB",
            reader=timm.data.readers.reader_image_folder.ReaderImageFolder(str(root)),
        )
    )


def test_image_with_its_mask_is_fast(root):
    body = """
image = Image.open(path).convert('RGB')
mask = torchvision.tv_tensors.Mask(Image.open(Path(path).parent.parent / f'{i}.png'))
image, mask = self.transform(image, mask)
return image, mask.long()"""
    steps = v2.RandomResizedCrop(24), v2.RandomHorizontalFlip(), *to_floats(v2)
    assert_is_fast(dataset_with(body, root, v2.Compose(steps)))


@pytest.mark.parametrize(
    "body",
    [
        "return self.transform(self.array[i].astype('f4'))",
        "return self.transform(Image.fromarray(self.array[i, ..., 0]))",
        "return TF.hflip(torch.ones(3, 90, 90))",
    ],
)
def test_floats_and_small_images_in_memory_are_left_to_the_library(root, body):
    make = dataset_with(body, root, v1.Compose([v1.ToTensor(), v1.Normalize([1], [2])]))
    assert_alike(make)
    fast = fastcollate.optimize(DataLoader(make(), 3))
    with mock.patch("fastcollate._user_code.dispatcher._recording") as recording:
        list(fast)
    assert not recording.called


def test_views_of_one_file_decode_it_once(root):
    make = dataset_with(f"{OPENINGS['chained']}\n{ENDINGS['views']}", root)
    list(fast := fastcollate.optimize(DataLoader(make(), 3)))
    with mock.patch.object(
        fastcollate._core, "render_images", wraps=fastcollate._core.render_images
    ) as render:
        list(fast)
    sources = [job[0] for call in render.call_args_list for job in call.args[0]]
    assert sum(isinstance(each, fastcollate._core.Jpeg) for each in sources) <= COUNT


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 2},
        pytest.param(
            {"num_workers": 1, "multiprocessing_context": "spawn"}, marks=pytest.mark.slow
        ),
    ],
)
def test_in_workers(root, options):
    assert_alike(folders(root)["wrapper"], **options)


def test_traceback_shows_the_users_own_line(root):
    make = dataset_with(f"{OPENINGS['chained']}\nreturn self.transform(image), 1 / (i - 4)", root)
    with pytest.raises(ZeroDivisionError) as caught:
        list(fastcollate.optimize(DataLoader(make(), 3)))
    last = traceback.extract_tb(caught.tb)[-1]
    assert (last.name, last.line) == ("__getitem__", "return self.transform(image), 1 / (i - 4)")


def test_source_that_was_edited_after_its_import_is_not_trusted(root, tmp_path, capsys):
    source = "class Mine:\n    def __getitem__(self, i):\n        return i + 1\n"
    (path := tmp_path / "edited.py").write_text(source)
    module = importlib.util.module_from_spec(
        spec := importlib.util.spec_from_file_location("m", path)
    )
    spec.loader.exec_module(module)
    path.write_text(source.replace("+", "-"))
    fast = fastcollate.optimize(DataLoader(module.Mine(), 2, sampler=[0, 1]), explain=True)
    assert next(iter(fast)).tolist() == [1, 2]
    assert f"no source that matches its code ({path}, line 2)" in capsys.readouterr().out


def test_debugger_steps_through_the_original(root):
    dataset, seen = folders(root)["wrapper"](), set()
    fast, before = fastcollate.optimize(DataLoader(dataset, 2)), sys.gettrace()
    sys.settrace(lambda frame, *_: seen.add(id(frame.f_code)))
    try:
        list(fast)
    finally:
        sys.settrace(before)
    assert id(Wrapper.__getitem__.__code__) in seen


@pytest.mark.parametrize(
    "place",
    [
        lambda: (Image, "open", lambda file, opens=Image.open: opens(file).rotate(180)),
        lambda: (Image.Image, "resize", lambda self, size, *_, **__: self.crop((0, 0, *size))),
        lambda: (v1.functional, "hflip", lambda image: image),
        lambda: (v1._functional_pil, "adjust_gamma", lambda image, *_: image),
    ],
)
def test_patch_after_the_first_batch_counts(root, place):
    parts = OPENINGS["chained"], EDITS["methods"], EDITS["functional"], ENDINGS["tuple"]
    loader = DataLoader(dataset_with("\n".join(parts), root)(), 3)
    list(fast := fastcollate.optimize(loader))
    with mock.patch.object(*place()):
        assert described(seeded(list, fast)) == described(seeded(list, loader))


def test_dataset_and_its_transform_are_left_as_they_were(root):
    dataset = folders(root)["wrapper"]()
    before = pickle.dumps(dataset)
    list(fastcollate.optimize(DataLoader(dataset, 2)))
    assert pickle.dumps(dataset) == before


def test_no_file_stays_open(root):
    make = dataset_with(f"{OPENINGS['pathlib']}\n{ENDINGS['tuple']}", root)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(fastcollate.optimize(DataLoader(make(), 3)))
        gc.collect()
    assert not caught


@pytest.mark.parametrize(
    ("part", "words"),
    [
        ("pass", "native: its images are transformed natively"),
        ("image = Image.fromarray(np.array(image))", "needs the pixels at <cell .*>, line 9"),
    ],
)
def test_explain_names_the_line(root, capsys, part, words):
    make = dataset_with(f"{OPENINGS['chained']}\n{part}\n{ENDINGS['tuple']}", root)
    fastcollate.optimize(DataLoader(make(), 3), explain=True)
    assert re.search(words, said := capsys.readouterr().out), said
    assert ("needs the pixels" in said) == (part != "pass")


def test_step_that_always_needs_the_pixels_is_soon_called_as_it_is(root):
    codes = []

    def blank(image):
        image[0] = 0
        codes.append(sys._getframe().f_code)
        return image

    dataset = torchvision.datasets.ImageFolder(root.parent, v1.Compose([training(), blank]))
    list(fastcollate.optimize(DataLoader(dataset, COUNT)))
    assert codes[0] is not blank.__code__
    assert codes[-1] is blank.__code__
