"""``num_workers="auto"``."""

import logging
import multiprocessing

from .. import _ranks
from .._errors import UntouchableError
from .._loader.config import LoaderConfig
from .isolation import Isolation, random_state_kept, summary
from .search import Search
from .under_test import LoaderUnderTest

_logger = logging.getLogger("fastcollate")

SECONDS = 3.0
_UNTRIED = 4  # workers, where trials cannot be run
_SHORT_EPOCH, _LONG_EPOCH = 0.02, 30.0  # seconds without workers


def choose_worker_count(config: LoaderConfig) -> int:
    """Every other argument stays. One that only applies to workers asks for at least one.

    An iterable gets at most one: with more, one that does not shard would be yielded many times.
    """
    given = config.prefetch_factor, config.multiprocessing_context, config.timeout
    least = int(any(given) or config.persistent_workers or config.split_batches)
    if multiprocessing.current_process().daemon:
        return _given_up(least, "this process is a daemon, which may have no children")
    untried, isolation = 1 if config.is_iterable else min(_UNTRIED, _ranks.rank_cpus()), Isolation()
    with random_state_kept():
        try:
            return max(least, _search(config, least, untried, isolation))
        except Exception as error:  # samples too slow for a trial, or one that the epoch reports
            stays = config.is_iterable or isolation.moved or isinstance(error, UntouchableError)
            return _given_up(least if stays else untried, summary(error))


def _given_up(count: int, cause: str) -> int:
    _logger.warning('num_workers="auto" takes %d without trying others: %s', count, cause)
    return count


def _search(config: LoaderConfig, least: int, untried: int, isolation: Isolation) -> int:
    search = Search(
        LoaderUnderTest(config, SECONDS, isolation),
        memory_limit=None,
        methods=[config.worker_method],
        persistence=[config.persistent_workers],
        prefetch=config.depth,
        least_workers=least,
        trusts_sharding=False,
    )
    epoch = (search.cost.loading + search.cost.collate) * (search.tested.batches or float("inf"))
    if epoch >= _SHORT_EPOCH:
        search.run()
    if (files := search.tested.shared_files) and not config.uses_threads:
        cause = f"forked workers would move one another's offset in {files[0]}"
        return _given_up(max(least, search.tested.needs_workers), cause)
    if epoch < _SHORT_EPOCH:
        return int(search.tested.needs_workers)
    if search.failures and len(search.results()) == 1:
        return _given_up(least, f"workers failed with {next(iter(search.failures.values()))}")
    if search.out_of_time and len(search.results()) == 1 and epoch > _LONG_EPOCH:
        if isolation.moved and not config.uses_threads:
            cause = f"no trial could show that workers open {min(isolation.moved)} for themselves"
            return _given_up(least, cause)
        return _given_up(untried, "workers are too slow to start for a trial, and yet worth it")
    return search.best().settings.workers
