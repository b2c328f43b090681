"""``num_workers="auto"``."""

import multiprocessing

from .. import _ranks
from .._loader.config import LoaderConfig
from .isolation import random_state_kept
from .one_shot import why_untouchable
from .search import Search
from .under_test import LoaderUnderTest

SECONDS = 3.0
_UNTRIED = 4  # workers, where trials cannot be run
_SHORT_EPOCH, _LONG_EPOCH = 0.02, 30.0  # seconds without workers


def choose_worker_count(config: LoaderConfig) -> int:
    """Every other argument stays. One that only applies to workers asks for at least one.

    An iterable gets at most one: with more, one that does not shard would be yielded many times.
    """
    given = config.prefetch_factor, config.multiprocessing_context, config.timeout
    least = int(any(given) or config.persistent_workers or config.split_batches)
    if multiprocessing.current_process().daemon:  # which may have no children
        return least
    untried = 1 if config.is_iterable else min(_UNTRIED, _ranks.rank_cpus())
    if why_untouchable(config):
        return least if config.is_iterable else untried
    with random_state_kept():
        try:
            return max(least, _search(config, least, untried))
        except Exception:  # samples too slow for a trial, or a bad one that the epoch will report
            return untried


def _search(config: LoaderConfig, least: int, untried: int) -> int:
    search = Search(
        LoaderUnderTest(config, SECONDS),
        memory_limit=None,
        methods=[config.worker_method],
        persistence=[config.persistent_workers],
        prefetch=config.depth,
        least_workers=least,
        trusts_sharding=False,
    )
    epoch = (search.cost.loading + search.cost.collate) * (search.tested.batches or float("inf"))
    if epoch < _SHORT_EPOCH:
        return int(search.tested.needs_workers)
    search.run()
    if search.out_of_time and len(search.results()) == 1 and epoch > _LONG_EPOCH:
        return untried  # workers are too slow to start for a trial, and yet worth it
    return search.best().settings.workers
