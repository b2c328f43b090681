"""All that we know of torchvision: its datasets, its transforms and its tensor classes."""

from torchvision import tv_tensors

from ..._images import kinds
from ..._images.steps import list_refusals
from .calls import twin_for
from .datasets import reader_for
from .steps import describe_step, refuses_lists
from .tensors import adapter_for

__all__ = ["adapter_for", "describe_step", "reader_for", "twin_for"]

kinds.TENSOR_FORMS |= {tv_tensors.Image, tv_tensors.Mask}
kinds.MASK_FORMS.add(tv_tensors.Mask)
list_refusals.append(refuses_lists)
