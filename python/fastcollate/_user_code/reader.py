"""Reads batches from a dataset that makes its samples with the user's own ``__getitem__``."""

import time
import types
from collections.abc import Sequence
from typing import Any

from .._collate.request import BatchRequest
from .._errors import Declined, add_context
from .._guards import Guards, defining_module
from .._images import cache
from .._images.deferred import ONE_BY_ONE
from .._images.pipeline import unusual_settings
from .._memory import fallbacks
from .._readers import indices as index_tools
from .._readers.leaves import NEEDS_SAMPLES
from .._readers.protocol import Batch, Finding, Reader
from . import source
from .assembly import Assembly
from .callees import Callees
from .dispatcher import DISPATCHER, follow, session_for, special_method
from .pacing import Pacing
from .survey import advice_on_caching, survey
from .whole_batch import WholeBatchReader, not_evaluated, takes_columns

_LONGEST_PAUSE = 256  # batches
_OWN_CODE = "its own code makes each sample"


class CodeReader(Reader):
    """Evaluates ``__getitem__`` for a whole batch if it can.

    Otherwise it runs that for each sample with its calls redirected, for as long as that gains.
    """

    makes_samples = runs_users_code = True

    def __init__(self, dataset: Any, guards: Guards) -> None:
        """Raises `Declined` unless the dataset has code that we can read."""
        kind = type(dataset)
        guards.attribute(guards.attribute(kind, "__getitem__"), "__code__")
        own = getattr(dataset, "__dict__", {})
        if guards.attribute(kind, "__getitems__") or guards.item(own, "__getitems__"):
            raise Declined("it has its own __getitems__")
        if type(method := special_method(kind, "__getitem__")) is not types.FunctionType:
            raise Declined("its __getitem__ is not written in Python")
        self._dataset, self._method = dataset, method
        self._callees = Callees(defining_module(method).partition(".")[0], DISPATCHER)
        self._pacing = Pacing()
        followed = self._callees.followed(method)
        if followed is None:
            raise Declined(_OWN_CODE)
        if isinstance(rewritten := followed.rewritten(method), str):
            raise Declined(f"{_OWN_CODE}, and cannot be read: {rewritten}")

        self._whole: WholeBatchReader | None = None
        self._declines = self._whole_to_skip = 0  # batches in a row
        self._loss = ""  # why the last of them was declined
        try:
            self._whole = WholeBatchReader(dataset, guards)
        except Declined as cause:
            self._not_whole = not_evaluated(cause)

    def __len__(self) -> int:
        return len(self._dataset)

    def findings(self) -> list[Finding]:
        return survey(self._method, self._dataset, self._callees)

    def cache_advice(self) -> str:
        return advice_on_caching(self._method, self._dataset, self._callees)

    def findings_for(self, request: BatchRequest | None) -> list[Finding]:
        (whole,) = [self._not_whole] if self._whole is None else self._whole.findings()
        if whole.is_native:
            if request is not None and takes_columns(request):
                return [whole]
            whole = not_evaluated(Declined(NEEDS_SAMPLES))
        findings = self.findings()
        return findings if any(each.is_native for each in findings) else [*findings, whole]

    def _read_whole(
        self, reader: WholeBatchReader, indices: Any, request: BatchRequest
    ) -> Batch | None:
        """Returns the batch, or None if ``__getitem__`` has to run for each of its samples."""
        if self._whole_to_skip > 0:
            self._whole_to_skip -= 1
        else:
            try:
                batch = reader.read(indices, request)
            except Declined as cause:
                self._loss = f"{type(self._dataset).__name__}: {cause}"
                self._declines += 1
                # A few odd batches, such as those with a short window, cause no pause.
                self._whole_to_skip = min(2 ** min(self._declines, 16) // 8, _LONGEST_PAUSE)
            else:
                self._declines = 0
                return batch
        if reader.has_applied:
            fallbacks.count("__getitem__ run for each sample", self._loss)
        return None

    def read(self, indices: Any, request: BatchRequest | None) -> Batch:
        """Takes the very index objects that the dataset would get."""
        if self._whole is not None and request is not None and takes_columns(request):
            batch = self._read_whole(self._whole, indices, request)
            if batch is not None:
                return batch
        if type(indices) is not list:
            indices = index_tools.as_given(indices)
        dataset = self._dataset
        if self._pacing.redirects():
            if not (cause := unusual_settings() or "a debugger is attached" * source.is_watched()):
                return self._redirected(indices, request)
            fallbacks.count("batch not built in place", f"{type(dataset).__name__}: {cause}")
        start, samples = time.perf_counter(), [dataset[index] for index in indices]
        self._pacing.note_as_it_is((time.perf_counter() - start) / len(samples))
        return samples

    def _redirected(self, indices: Sequence[object], request: BatchRequest | None) -> Batch:
        dataset, method, uses = self._dataset, self._method, self._callees.uses
        followed = self._callees.followed(method)
        assert followed is not None
        needs_pixels, start = "", time.perf_counter()
        with Assembly(len(indices), request) as assembly:
            for index in indices:
                followed.idle_calls = 0
                with session_for(self._callees) as session:
                    try:
                        box = [follow(method, (dataset, index), {})()]
                    except Exception as error:
                        add_context(
                            error, f"while loading index {index!r} of {type(dataset).__name__}"
                        )
                        raise
                    assembly.add(box, session)
                needs_pixels = session.needs_pixels or needs_pixels
            batch = assembly.finish()
        if needs_pixels:
            fallbacks.count(ONE_BY_ONE, f"{type(dataset).__name__} {needs_pixels}")
        seconds = (time.perf_counter() - start) / len(indices)
        has_deferred = assembly.has_gained or self._callees.uses != uses
        gains_later = assembly.has_copied_early or cache.active.store is not None
        self._pacing.note_redirected(None if gains_later else seconds, has_deferred)
        return batch
