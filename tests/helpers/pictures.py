"""Made-up images and files, and what torchvision makes of them."""

import io
import random

import numpy as np
import pytest
import torch
from PIL import Image

from support import assert_same

try:
    import torchvision
    from torchvision import transforms as v1
    from torchvision.transforms import v2
except (ImportError, RuntimeError):  # it does not load beside a torch of another build
    torchvision = v1 = v2 = None

needs_torchvision = pytest.mark.skipif(torchvision is None, reason="needs torchvision")
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def noise(height, width, channels=3, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)


def picture(height, width, seed=0):
    """With smooth areas and sharp detail."""
    coarse = Image.fromarray(noise(height // 8 + 1, width // 8 + 1, seed=seed))
    return Image.blend(coarse.resize((width, height)), Image.fromarray(noise(height, width)), 0.3)


def encoded(image, format="JPEG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def to_floats(version):
    if version is v1:
        return [v1.ToTensor(), v1.Normalize(MEAN, STD)]
    return [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]


def training(version=None, size=24):
    version = version or v1
    steps = version.RandomResizedCrop(size), version.RandomHorizontalFlip()
    return version.Compose([*steps, *to_floats(version)])


def seeded(function, *arguments, seed=0):
    """The result or the error, and the states of all three generators after it."""
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    try:
        result = function(*arguments)
    except Exception as error:
        result = type(error), str(error)
    others = torch.tensor([hash(random.getstate()[1]), np.random.randint(1 << 60)])
    return result, torch.cat([torch.get_rng_state(), others])


def assert_same_image(ours, theirs):
    if isinstance(theirs, Image.Image):
        assert ours.mode == theirs.mode
        ours, theirs = np.asarray(ours), np.asarray(theirs)
    elif isinstance(theirs, torch.Tensor):
        assert type(ours) is type(theirs)
        ours, theirs = (
            x.as_subclass(torch.Tensor).clone(memory_format=torch.contiguous_format)
            for x in (ours, theirs)
        )
    assert_same(ours, theirs)


def described(value):
    """Everything about a result that the user's code could see."""
    if isinstance(value, Image.Image):
        return type(value), value.mode, value.size, value.tobytes(), repr(value.info)
    if isinstance(value, torch.Tensor):
        plain = value.as_subclass(torch.Tensor)
        data = plain.flatten().contiguous().view(torch.uint8).numpy().tobytes()
        return type(value), value.dtype, value.shape, value.stride(), data, repr(vars(value))
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.strides, value.tobytes()
    if isinstance(value, dict):
        return type(value), [(key, described(each)) for key, each in value.items()]
    if isinstance(value, (tuple, list)):
        return type(value), list(map(described, value))
    return value
