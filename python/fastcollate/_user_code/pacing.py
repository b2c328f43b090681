"""Decides, batch by batch, whether redirecting a dataset's calls is worth what it costs.

Both ways give the same batches, so the choice may rest on a clock.
"""

CHEAP_SECONDS = 6e-4  # for a sample. Beyond it, what redirecting costs is lost in the rest.
_LONGEST_PAUSE = 256  # batches
_COLLATING_SHARE = 1.1  # Samples that were loaded as they are have yet to be stacked.


class Pacing:
    """Remembers how one dataset's recent batches went. Threads may safely race for it."""

    def __init__(self) -> None:
        self._pause = self._to_skip = 0  # batches
        self._is_warm = False
        self._own_seconds: float | None = None  # for a sample that is loaded as it is

    def redirects(self) -> bool:
        """Returns whether the next batch is to be redirected."""
        self._to_skip -= 1
        return self._to_skip < 0

    def note_as_it_is(self, seconds: float) -> None:
        self._own_seconds = seconds

    def note_redirected(self, seconds: float | None, has_deferred: bool) -> None:
        """Takes a sample's time, or None if that does not show the whole gain."""
        was_warm, self._is_warm, own = self._is_warm, True, self._own_seconds
        is_timed = was_warm and seconds is not None and seconds < CHEAP_SECONDS
        if has_deferred and is_timed and own is None:
            self._to_skip = 1  # which is a trial
            return
        is_slower = is_timed and (seconds or 0) > (own or 0) * _COLLATING_SHARE
        gains = has_deferred and not is_slower
        self._to_skip = self._pause = 0 if gains else min(4 * self._pause or 4, _LONGEST_PAUSE)
