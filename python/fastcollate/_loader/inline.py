"""Loading with no workers, by way of torch's own iterator."""

from collections.abc import Callable

from .._compat.fetching import Fetcher
from .._compat.loaders import batch_loader_of, fetcher_of
from .config import LoaderConfig
from .resume.progress import Progress
from .source import END, Failure


class InlineSource:
    """A `Source` with no workers. It lasts for one epoch."""

    def __init__(self, config: LoaderConfig, progress: Progress) -> None:
        self._config, self._progress = config, progress
        self._generator = progress.seed_generator(config.generator)
        self._load: Callable[[], object]
        if not config.is_iterable:
            self._load = batch_loader_of(self._torch_iterator())
            return
        if config.generator is None:  # Reading a stream again repeats the draw of the seed too.
            self._generator = None
        recorder = progress.stream_recorder()
        recorder.open(self._open_stream)
        self._load, progress.live = recorder.read, recorder

    def _torch_iterator(self) -> object:
        return iter(self._config.replace(generator=self._generator).torch_loader())

    def _open_stream(self) -> tuple[Fetcher, Callable[[int, object], object]]:
        load = batch_loader_of(iterator := self._torch_iterator())
        if self._generator is not None:  # in case the stream has to be opened again
            self._generator = self._progress.copy_of_seed_generator(self._generator)
        return fetcher_of(iterator), lambda number, indices: load()

    def take(self) -> object:
        progress = self._progress
        try:
            batch = self._load()
        except StopIteration:
            return END
        except Exception as error:
            batch = Failure(error)
        progress.count += 1
        progress.readers[0].taken += 1
        if progress.after_next_batch:
            progress.variables.restore(progress.after_next_batch)
            progress.after_next_batch = {}
        try:
            return batch
        finally:
            del batch  # An error's traceback holds this frame.

    def restart(self) -> None:
        raise NotImplementedError

    def alive(self) -> bool:
        return False

    def close(self, *, abruptly: bool = False) -> None:
        if (recorder := self._progress.live) is not None:
            self._progress.note_stream()  # before the stream is dropped, which may change its state
            recorder.forget_loaded_states()
        self._progress.live, self._load = None, iter(()).__next__
