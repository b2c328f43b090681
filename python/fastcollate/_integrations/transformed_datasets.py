"""Reads a Hugging Face ``Dataset`` of images under ``with_transform``.

The transform gets the batch that the library would give it, with pending images for the JPEGs.
"""

import functools
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

from datasets import Dataset, Image

from .._batch.row_threads import RowThreadPool
from .._batch.selection import scratch
from .._collate.request import BatchRequest
from .._compat import libraries, transforms
from .._errors import Declined
from .._guards import Guards, defining_module
from .._images.cache_size import cache_advice
from .._images.deferred import ONE_BY_ONE
from .._images.pipeline import unusual_settings
from .._images.recipe import Recipe, Source
from .._images.sources import BYTES_FOR_A_THREAD, Files, Resources
from .._memory import fallbacks
from .._readers.indices import as_given
from .._readers.protocol import Batch, Finding, Reader
from .._tables.hugging_face import TRANSFORMED
from .._user_code import source
from .._user_code.assembly import Assembly
from .._user_code.callees import Callees
from .._user_code.dispatcher import DISPATCHER, choose, session_for
from .._user_code.pending import Pending
from .._user_code.survey import function_of, survey


def _undecoded(file: Any, mode: str | None, decode: Callable[[], object]) -> object:
    """Returns what the library makes of a whole file. An upright JPEG is decoded only on demand.

    A transform usually leaves the original in the batch, where nothing reads it.
    """
    from PIL import Image as Pillow

    is_stored = isinstance(file, bytes)
    image = Pillow.open(io.BytesIO(file if is_stored else Path(file).read_bytes()))
    if (
        image.format != "JPEG"
        or image.info.keys() & {"exif", "xmp"}
        or mode not in (None, image.mode)
    ):
        return decode()
    image.filename = "" if is_stored else file
    transforms.forbid_drafts(image)
    return image


def _held(feature: Image, stored: list[Any], resources: Resources) -> list[object]:
    """Returns a column's values, with pending images for those that need no decoding yet."""
    files = [(each or {}).get("bytes") or (each or {}).get("path") or b"" for each in stored]

    def load(position: int) -> object:
        return None if stored[position] is None else feature.decode_example(stored[position])

    values = []
    opened = Files(load, files, feature.mode, True).open(resources)
    for file, found in zip(files, opened, strict=True):
        if isinstance(found, Source) and found.pixels is not None:
            lazily = functools.partial(_undecoded, file, feature.mode, found.load)
            found = found._replace(load=lazily)
        values.append(Pending(Recipe(found)) if isinstance(found, Source) else found)
    return values


class TransformedReader(Reader):
    """Runs the transform with its calls redirected, for as long as the guards hold."""

    makes_samples = runs_users_code = True

    def __init__(self, dataset: Dataset, guards: Guards) -> None:
        """Raises `Declined` unless it has a transform that we can read, and images to decode."""
        for name in libraries.HUGGING_FACE_STATE:
            if isinstance(value := guards.attribute(dataset, name), (list, dict)):
                guards.contents(value)
        settings, features = dataset.format, dataset.features
        names = [name for name in dataset.column_names if name in settings["columns"]]
        self._images = {
            n: features[n] for n in names if type(features[n]) is Image and features[n].decode
        }
        self._transform = settings["format_kwargs"].get("transform")
        function = function_of(self._transform)
        is_plain = settings["type"] == "custom" and not settings["output_all_columns"]
        decodes_as_written = guards.keeps_methods(Image, Image, "decode_example")
        if function is None or not (is_plain and self._images and decodes_as_written):
            advice = "If the transform draws no random numbers, Dataset.map would do its work once."
            raise Declined(TRANSFORMED, advice)
        self._dataset, self._function = dataset, function
        self._callees = Callees(defining_module(function).partition(".")[0], DISPATCHER)
        self._stored = dataset.with_format(None).select_columns(names)
        for name in self._images:
            self._stored = self._stored.cast_column(name, Image(decode=False))

    def __len__(self) -> int:
        return len(self._dataset)

    def findings(self) -> list[Finding]:
        is_function = self._transform is self._function
        owner = None if is_function else getattr(self._transform, "__self__", self._transform)
        _, *found = survey(self._function, owner, self._callees)
        decoded = Finding(True, "its JPEGs are decoded. Pillow decodes any other file")
        return [Finding(False, "its transform runs for each batch"), decoded, *found]

    def cache_advice(self) -> str:
        return cache_advice(None, len(self))

    def read(self, indices: Any, request: BatchRequest | None) -> Batch:
        if cause := unusual_settings() or "a debugger is attached" * source.is_watched():
            raise Declined(cause)
        batch, target = self._stored[as_given(indices)], scratch()
        resources = Resources(target, RowThreadPool(target.threads), BYTES_FOR_A_THREAD)
        with session_for(self._callees) as session:
            for name, feature in self._images.items():
                batch[name] = DISPATCHER.private(_held(feature, batch[name], resources))
            batch = choose(self._transform, (DISPATCHER.private(batch),), {})()
            if session.needs_pixels:
                fallbacks.count(ONE_BY_ONE, f"the transform {session.needs_pixels}")
            if type(batch) is not dict or session.leaves(batch) is None:
                batch = session.made_real(batch)
            count = len(DISPATCHER.container(batch[next(iter(batch))]))
            columns = {name: DISPATCHER.container(values) for name, values in batch.items()}
            with Assembly(count, request, owns_samples=False) as assembly:
                for row in range(count):
                    sample = {name: values[row] for name, values in columns.items()}
                    assembly.add([DISPATCHER.private(sample)], session)
                return assembly.finish()
