"""Lets a proxy build batches in place in a loader whose collate function is not ours.

That works for torch's ``default_collate``, and for a user's function that begins with it. Either
gets a `PendingBatch` in place of the samples.
"""

from torch.utils.data import default_collate

from .._batch.skeleton import as_samples
from .._collate.api import DefaultCollate
from .._collate.default_first import UNPINNED, obstacle_in, pending
from .._collate.request import BatchRequest
from .._collate.stand_in import StandIn
from .._compat import modes
from .._compat.pending_batch import is_default_collate
from .._readers.protocol import Batch
from .._user_code.collating import UserCollate

_DEFAULT = {pins: BatchRequest(DefaultCollate(), pins) for pins in (False, True)}
_MOST_FUNCTIONS = 8


class ForeignCollates:
    """Remembers what was read of the collate functions that one dataset has met."""

    def __init__(self) -> None:
        # Each stand-in keeps its function's id its own. As in a plan, a function that needed
        # samples when it was first met is not read again.
        self._by_id: dict[int, tuple[UserCollate, str]] = {}

    def request_for(self, collate_fn: object, loader_pins: bool) -> BatchRequest | None:
        """Returns the request, or None unless only ``default_collate`` will see the samples."""
        if (known := self._by_id.get(id(collate_fn))) is None:
            if is_default_collate(collate_fn):
                return None if modes.torch_is_watching() else _DEFAULT[loader_pins]
            if not callable(collate_fn) or isinstance(collate_fn, StandIn):
                return None
            if collate_fn is default_collate:  # A patch to it may be undone.
                return None
            if len(self._by_id) >= _MOST_FUNCTIONS:
                self._by_id.clear()
            stand_in = UserCollate(collate_fn)
            known = self._by_id[id(collate_fn)] = stand_in, obstacle_in(stand_in)
        stand_in, first_obstacle = known
        if first_obstacle or modes.torch_is_watching() or obstacle_in(stand_in):
            return None
        return BatchRequest(UNPINNED, loader_pins)

    def handed_over(self, batch: Batch, collate_fn: object, loader_pins: bool) -> object:
        """Returns what the function is to get. The code that loaded may have patched it since."""
        request = self.request_for(collate_fn, loader_pins)
        return as_samples(batch) if request is None else pending(request.__call__, batch)
