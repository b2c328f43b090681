"""``stack(samples, out=tensor)``."""

import torch

from .. import _core
from .._batch.columns import Column
from .._errors import ArgumentTypeError, MismatchError
from .._memory import placement
from .field import type_name
from .walk import Walk


def stack_into(samples: Column, out: object) -> torch.Tensor:
    if not isinstance(out, torch.Tensor):
        raise ArgumentTypeError(f"out: expected a tensor, got {type_name(out)}")
    walk = Walk(placement.choose(pin_memory=False))
    writable = torch.is_inference_mode_enabled() or not out.is_inference()
    if (
        walk.native
        and writable
        and not (walk.has_handler and walk.has_handler(samples[0]))
        and _core.stack_arrays(tuple(samples), walk.target, out) is not None
    ):
        torch.autograd.graph.increment_version(out)  # so that autograd notices the write
        return out

    # `out` is strided, overlaps a sample or is wrong, or the samples need more than a copy.
    batch = walk.collate(samples)
    if not isinstance(batch, torch.Tensor):
        raise ArgumentTypeError(
            f"out: needs samples that make one tensor, got samples of {type_name(samples[0])}"
        )
    if batch.shape != out.shape or batch.dtype != out.dtype:
        raise MismatchError(
            f"out: expected shape {tuple(batch.shape)} and dtype {batch.dtype}, "
            f"got {tuple(out.shape)} and {out.dtype}."
        )
    return out.copy_(batch)
