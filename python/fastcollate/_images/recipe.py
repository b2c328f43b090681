"""A recipe is one image's source and its operations, with every parameter already drawn.

*Recording* a step makes its random draws and adds operations. It touches no pixels, and it runs in
sample order on the calling thread. *Executing* a recipe draws nothing, so any thread may do that.

Each operation can be done by its library's function. Most also name a kernel in
csrc/core/image/ops, which gives the same pixels. To add an operation, write its kernel there, and
a `CheckedKernel` that ties it to the library's function.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from .. import _core
from .._errors import Declined
from .kinds import Kind, Pillow, Size, inspect, pixels_of

# Does an operation on a real image, as the library does. It must neither draw nor raise.
LibraryCall = Callable[[Any, "Operation"], object]
LOOK_UP = "look_up"  # the kernel that maps values through a `Table`, as the result is written
_KERNELS_THAT_KEEP_VALUES = "crop", "flip_across", "flip_down"  # These commute with any table.


class Table:
    """What some consecutive steps, which map each value on its own, make of the 256 bytes.

    The user's own steps compute the entries, so those have the library's very bits.

    Attributes:
        kind: The kind of image that the steps give.
        entries: The table for the engine, or None if the steps did not start from bytes.
    """

    def __init__(self, ramp: object, kind: Kind, from_bytes: bool) -> None:
        self._ramp, self.kind = ramp, kind
        values = pixels_of(ramp)
        self.is_interleaved = kind.channels > 1 and values.stride(0) == 1
        self.data = values.flatten().view(torch.uint8).numpy().tobytes()
        self.entries = _core.ImageTable(self.data, kind.channels) if from_bytes else None
        self.keeps_values = self.entries is not None and self.entries.keeps_values

    def followed_by(self, step: Callable[[object], object]) -> "Table":
        """Returns the table of these steps and one more, or raises `Declined`."""
        given = copy.deepcopy(self._ramp)
        try:
            ramp = step(given)
            # A mean for each pixel may happen to fit the ramp, but it cannot fit this too.
            pixel = step(self.kind.wrap(pixels_of(self._ramp)[:, :1, :1].clone()))
        except Exception as error:  # The step will raise it again, for the real image.
            raise Declined(f"raises {type(error).__name__} for this kind of image") from None
        if ramp is given and self.kind.form is Pillow:  # as from v2's steps for tensors
            return self
        found = inspect(ramp)
        if found is None or (found[0].channels, found[1]) != (self.kind.channels, (16, 16)):
            raise Declined("does not give a grey or colour image for this input")
        if inspect(pixel) != (found[0], (1, 1)):
            raise Declined("treats each position in its own way")
        if found[0].dtype.is_complex:
            raise Declined("gives complex numbers")
        return Table(ramp, found[0], self.entries is not None)


@functools.cache
def identity(kind: Kind) -> Table:
    """Returns the table of an image to which nothing has been done yet."""
    ramp = torch.arange(256).to(kind.dtype).view(1, 16, 16).repeat(kind.channels, 1, 1)
    return Table(kind.wrap(ramp), kind, kind.dtype is torch.uint8)


class Operation(NamedTuple):
    """One thing that is done to an image. The engine reads the first three fields."""

    kernel: str | None  # None if the library has to do it
    size: Size  # of the result
    arguments: tuple[Any, ...]  # integers, floats and names
    function: LibraryCall
    table: Table  # the values and the kind of the result, counted from the last library call
    cause: str = ""  # why there is no kernel
    given: tuple[Any, ...] = ()  # what `function` passes on to the library
    keeps_info: bool = True  # whether the result has the metadata of a PIL image
    is_fixed: bool = False  # whether it is the same in every epoch. Only a cache asks.


class Erasure(NamedTuple):
    """Overwrites a rectangle of a tensor. Unlike a kernel, it works on values of any dtype."""

    rows: slice
    columns: slice
    values: torch.Tensor  # which broadcast to the rectangle
    in_place: bool  # whether the library leaves out the copy, and so keeps any gaps

    def apply(self, image: torch.Tensor) -> None:
        image[..., self.rows, self.columns] = self.values

    def as_library_does(self, image: Any, _: object = None) -> torch.Tensor:
        result: torch.Tensor = image if self.in_place else image.clone()
        self.apply(result)
        return result


class Source(NamedTuple):
    """An image that a recipe starts from. Reading it can no longer fail."""

    kind: Kind
    size: Size
    pixels: object  # a JPEG or an array for the engine, or None if Pillow holds them
    load: Callable[[], Any]  # returns the image as the user's code would get it
    info: Callable[[], dict[str, object]] = dict  # returns Pillow's metadata
    is_plain: bool = False  # whether the engine can make an image just like the one of `load`
    held_bytes: int = 0  # the memory that it takes until it is executed
    is_private: bool = False  # whether nothing but recipes can reach its pixels
    cached: Any = None  # its `cache.CachedFile`, which the executor asks for the pixels

    @property
    def is_loaded(self) -> bool:
        """Whether `load` costs nothing, and no cache needs to see the work."""
        return (self.pixels is None and not self.cached) or self.kind.form is not Pillow


def source_of(image: Any) -> Source | None:
    """Returns a real image as a source, or None if it is not a grey or colour image."""
    if (found := inspect(image)) is None:
        return None
    kind, size = found
    if kind.form is Pillow:
        image.load()  # on this thread, since images that are only opened may share a file
        held = 4 * size[0] * size[1]
        return Source(kind, size, None, lambda: image, lambda: image.info, held_bytes=held)
    return Source(kind, size, pixels_of(image) if kind.is_subclass else image, lambda: image)


class Origin(Protocol):
    """An image that the user's code holds, and for which a recipe stands until it is extended."""

    def real(self) -> object:
        """Returns that very image."""

    def note_reading(self) -> None:
        """Is told that a step would have read the pixels by now."""


class Recipe:
    """A source, its operations, and then its erasures. `size` and `table` describe the result."""

    __slots__ = "erasures", "is_fixed", "operations", "origin", "size", "source", "table"

    def __init__(self, source: Source) -> None:
        self.source, self.size, self.table = source, source.size, identity(source.kind)
        self.operations: list[Operation] = []
        self.erasures: tuple[Erasure, ...] = ()
        self.origin: Origin | None = None
        self.is_fixed = source.cached is not None  # until a step may have drawn

    def copy(self) -> "Recipe":
        other = object.__new__(Recipe)
        other.source, other.size, other.table = self.source, self.size, self.table
        other.operations, other.erasures = self.operations.copy(), self.erasures
        other.origin, other.is_fixed = self.origin, self.is_fixed
        return other

    @property
    def may_be_a_view(self) -> bool:
        """Whether the library's result could share its memory with the source."""
        source, result = self.source.kind, self.table.kind
        return source.form is not Pillow and source.dtype == result.dtype

    def add(
        self,
        kernel: str,
        size: Size,
        arguments: tuple[object, ...],
        function: LibraryCall,
        cause: str = "",
        given: tuple[object, ...] = (),
        keeps_info: bool = True,
        channels: int = 0,
    ) -> None:
        """Adds an operation that keeps the form and dtype. With a `cause`, the library will do it.

        `channels` is the result's number of channels, if the operation may change that.
        """
        if self.erasures or self.origin:
            self._prepare_to_extend()
        table = self.table
        if not table.keeps_values and not (table.entries and kernel in _KERNELS_THAT_KEEP_VALUES):
            cause = cause or f"{kernel} has no kernel once the values are not the original bytes"
        if cause or channels:
            kind = table.kind._replace(channels=channels) if channels else table.kind
            table = self.table = identity(kind)
        self.size, name = size, None if cause else kernel
        self.operations.append(
            Operation(name, size, arguments, function, table, cause, given, keeps_info)
        )

    def mark_fixed(self, count: int) -> None:
        """Notes that a step which draws nothing has added the operations after that many."""
        self.operations[count:] = (each._replace(is_fixed=True) for each in self.operations[count:])

    def add_mapping(self, table: Table, function: LibraryCall) -> None:
        """Adds a step that maps each value on its own. `table` follows on from this recipe's."""
        if self.erasures or self.origin:
            self._prepare_to_extend()
        if table.entries is not None:
            operation = Operation(LOOK_UP, self.size, (), function, table)
        else:
            cause = "mapping values has no kernel once they are not bytes"
            operation = Operation(None, self.size, (), function, identity(table.kind), cause)
        self.table = operation.table
        self.operations.append(operation)

    def add_erasure(self, erasure: Erasure) -> None:
        """Adds an erasure, or raises `Declined` if that could reach the source's memory."""
        if erasure.in_place and self.may_be_a_view:
            raise Declined("may edit the original tensor in place")
        self.erasures, self.origin = (*self.erasures, erasure), None
        self.table = identity(self.table.kind)  # which a later step must start from

    def _prepare_to_extend(self) -> None:
        if self.origin is not None:
            self.origin.note_reading()
            self.origin = None
        cause = "erasing has no kernel before another step"
        for each in self.erasures:
            self.operations.append(
                Operation(None, self.size, (), each.as_library_does, self.table, cause)
            )
        self.erasures = ()
