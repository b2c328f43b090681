"""The reader that evaluates ``__getitem__`` once for each batch."""

import types
from typing import Any

from torch.utils.data import ConcatDataset

from ..._collate.request import BatchRequest, has_handler
from ..._compat import collation, modes
from ..._errors import Declined
from ..._guards import Guards, defining_module
from ..._readers.leaves import NEEDS_SAMPLES
from ..._readers.protocol import Batch, Finding, Reader
from ..source import is_watched, place_of, source_of
from .casts import WarnsOnce
from .columns import batch_of
from .interpreter import Evaluation
from .joined import joined_batch
from .numbers import index_rows
from .objects import class_attribute
from .values import NotListed

_EVALUATED = "its __getitem__ is evaluated once for each batch, with no Python for each sample"


def takes_columns(request: BatchRequest) -> bool:
    """Returns whether no code of the user's gets the samples, and could tell copies from views."""
    return request.only_stacks or request.replacement is not None or not request.shows_values


class WholeBatchReader(Reader):
    """Reads a dataset whose ``__getitem__`` only indexes, casts and packs what it holds.

    Attributes:
        has_applied: Whether it has ever evaluated the code, so that to decline is to lose speed.
    """

    def __init__(self, dataset: Any, guards: Guards) -> None:
        """Raises `Declined` if the code that every sample runs is not on the list."""
        guards.attribute(type(dataset), "__getitem__")
        method = class_attribute(type(dataset), "__getitem__")
        if type(method) is not types.FunctionType:
            raise Declined("its __getitem__ is not written in Python")
        source_of(method)
        self._dataset, self._method = dataset, method
        self._package = defining_module(method).partition(".")[0]
        self._is_joined = method is ConcatDataset.__getitem__ and self._package == "torch"
        evaluation = Evaluation(self._package)
        obstacle = self._try_first_sample(evaluation)
        if isinstance(obstacle, NotListed) and not evaluation.has_branched:
            raise obstacle
        self.has_applied = obstacle is None

    def __len__(self) -> int:
        return len(self._dataset)

    def _evaluate(self, evaluation: Evaluation, indices: Any, only_stacks: bool) -> Batch:
        try:
            index = index_rows(indices)
            if self._is_joined:
                return joined_batch(evaluation, self._dataset, index, only_stacks)
            result = evaluation.run(self._method, (self._dataset, index), {})
            return batch_of(result, len(index.base), only_stacks)
        except Declined as cause:
            if not str(cause).endswith(")") or ", line " not in str(cause):
                cause.args = (f"{cause} ({evaluation.place or place_of(self._method.__code__)})",)
            raise

    def _try_first_sample(self, evaluation: Evaluation) -> Declined | None:
        """Returns what keeps the first sample from being evaluated, if anything does."""
        try:
            with modes.unwatched():
                self._evaluate(evaluation, [0], only_stacks=True)
        except WarnsOnce:
            pass
        except Declined as cause:
            return cause
        return None

    def findings(self) -> list[Finding]:
        if (obstacle := self._try_first_sample(Evaluation(self._package))) is None:
            return [Finding(True, _EVALUATED)]
        return [not_evaluated(obstacle)]

    def read(self, indices: Any, request: BatchRequest | None) -> Batch:
        """Takes the very index objects that the dataset would get."""
        if request is None or not takes_columns(request):
            raise Declined(NEEDS_SAMPLES)
        if is_watched():
            raise Declined("a debugger is attached")
        try:
            batch = self._evaluate(Evaluation(self._package), indices, request.only_stacks)
        except WarnsOnce:
            WarnsOnce.has_run = True
            raise
        if collation.anything_registered() and not isinstance(batch, list):
            for path, column in batch.columns.items():
                if has_handler(batch.samples[0], path) or has_handler(column.specimen(), ()):
                    raise Declined("a registered collate function needs samples")
        self.has_applied = True
        return batch


def not_evaluated(cause: Declined) -> Finding:
    """Returns the line of ``explain`` for a ``__getitem__`` that has to run for each sample."""
    return Finding(False, f"its __getitem__ runs for each sample, because {cause}")
