"""The private names of torch's modules, torchvision's transforms and Pillow's images."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import private

_FEATURE = "transforming images natively"
# Each is a dict of hooks that every module's call runs, or None if this torch lacks it.
GLOBAL_HOOKS = [
    private(f"torch.nn.modules.module:_global_forward_{name}", _FEATURE)
    for name in ("hooks", "pre_hooks")
]
# If a module has one of these, and it is not empty, a call does more than `forward`.
CALL_ATTRIBUTES = "_forward_hooks", "_forward_pre_hooks", "_compiled_call_impl"
# Torchvision before 0.21 has these names for ``make_params`` and ``transform``.
OLD_METHODS = "_get_params", "_transform"
# A v2 step's ``forward`` also goes through these.
CALL_KERNEL = "_call_kernel"
DISPATCH_METHODS = "_needs_transform_list", CALL_KERNEL
# The steps of the AutoAugment family have some of these.
SPACE, APPLY = "_augmentation_space", "_apply_image_or_video_transform"
AUGMENT_METHODS = SPACE, APPLY, "_sample_dirichlet", "_get_random_item"
V1_APPLY, V2_POLICIES = "_apply_op", "_policies"
V2_SPACE, V2_PARTIAL_SPACE = "_AUGMENTATION_SPACE", "_PARTIAL_AUGMENTATION_SPACE"
AUGMIX_BINS = "_PARAMETER_MAX"
TIMM_ERASE = "_erase"  # the method of timm's ``RandomErasing`` that does one image
# The module and the global in which ``tv_tensors.set_return_type`` keeps its setting.
RETURN_TYPE = "torchvision.tv_tensors._torch_function_helpers", "_TORCHFUNCTION_SUBCLASS"
# A v2 constructor derives these from `fill` and `ratio`, and the step then reads only them.
FILL, LOG_RATIO = "_fill", "_log_ratio"


# With these, v2 takes a sample apart and puts it together again.
flatten = private("torch.utils._pytree:tree_flatten", _FEATURE)
unflatten = private("torch.utils._pytree:tree_unflatten", _FEATURE)
sample_dirichlet = private("torch:_sample_dirichlet", _FEATURE)


def parameter_function(step: object) -> Callable[[list[object]], dict[str, Any]]:
    """Returns the method with which a v2 transform draws its parameters."""
    name = "make_params" if hasattr(step, "make_params") else OLD_METHODS[0]
    method: Callable[[list[object]], dict[str, Any]] = getattr(step, name)
    return method


def has_kernel(function: object, form: type) -> bool:
    """Returns whether a function of v2 takes that class. Its steps pass any other through."""
    from torchvision.transforms.v2.functional._utils import _get_kernel

    try:
        _get_kernel(function, form)
    except TypeError:
        return False
    return True


def solve_perspective(start: object, end: object) -> None:
    """Raises as ``perspective`` would, if those corners give no matrix."""
    from torchvision.transforms.functional import _get_perspective_coeffs

    _get_perspective_coeffs(start, end)


def release_file(image: Any) -> None:
    """Lets go of an opened image's file as loading it would, and closes it if Pillow opened it."""
    if image.fp is not None and getattr(image, "_exclusive_fp", False):
        image.fp.close()
    image.fp = None


def forbid_drafts(image: Any) -> None:
    """Makes an opened JPEG ignore ``draft``, as a loaded one does. It is decoded at full scale."""
    image.decoderconfig = 1, 0


def paste_into_array(
    image: Any, corner: tuple[int, ...], size: tuple[int, int]
) -> NDArray[np.uint8]:
    """Returns a rectangle of a loaded grey or RGB image. ``tobytes`` would copy it three times."""
    from PIL import Image

    (top, left), (height, width) = corner, size
    mode, bands = ("L", 1) if image.mode == "L" else ("RGBX", 4)
    array = np.empty((height, width, bands), np.uint8)
    mapped = Image.frombuffer(mode, (width, height), array, "raw", mode, 0, 1)
    mapped.im.paste(image.im, (-left, -top, image.width - left, image.height - top))
    return array
