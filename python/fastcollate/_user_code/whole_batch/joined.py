"""Evaluates a ``ConcatDataset``, once for each member that has some of the batch."""

from typing import Any

import numpy as np
import torch

from ..._batch.selection import merged
from ..._batch.skeleton import BatchSkeleton
from ..._errors import Declined
from .columns import batch_of
from .indexing import positions
from .interpreter import Evaluation
from .objects import attribute, class_attribute, is_followed
from .values import NotListed, Rows

_FEWEST_ROWS = 16  # of a member on average, below which its evaluation takes longer than they do


def joined_batch(
    evaluation: Evaluation, dataset: Any, index: Rows, only_stacks: bool
) -> BatchSkeleton:
    """Returns the batch of a dataset that has ``ConcatDataset``'s own ``__getitem__``."""
    members, sizes = attribute(dataset, "datasets"), attribute(dataset, "cumulative_sizes")
    if not (type(members) is type(sizes) is list and 0 < len(members) == len(sizes)):
        raise Declined("the concatenation has been changed")
    if index.kind != "number" or index.array().min() < 0:
        raise Declined("the indices of a concatenation are not Python's, or are negative")
    numbers, starts = positions(index, sizes[-1]), np.array([0, *sizes], np.int64)
    owners = starts.searchsorted(numbers, side="right") - 1
    present = np.unique(owners).tolist()
    if len(present) > max(2, len(numbers) // _FEWEST_ROWS):
        raise Declined("the batch has few samples of each concatenated dataset")
    pieces = []
    for owner in present:
        member, own = members[owner], numbers[owners == owner] - starts[owner]
        method = class_attribute(type(member), "__getitem__")
        if not is_followed(method, evaluation.package):
            raise NotListed(f"it indexes a {type(member).__name__}")
        result = evaluation.run(method, (member, Rows("number", own, None, torch.int64)), {})
        pieces.append(batch_of(result, len(own), only_stacks))
    skeletons = [piece for piece in pieces if isinstance(piece, BatchSkeleton)]
    if len(skeletons) < len(pieces) or len({repr(each.samples) for each in skeletons}) > 1:
        raise Declined("the concatenated datasets give samples with different fields")
    order = owners.argsort(kind="stable").argsort()
    first = skeletons[0]
    columns = {at: merged([each.columns[at] for each in skeletons], order) for at in first.columns}
    return BatchSkeleton(first.samples, columns, len(order))
