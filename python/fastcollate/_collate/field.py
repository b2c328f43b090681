"""A field's place in the samples, for errors that point to it."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from .. import _core, _tree
from .._batch.columns import Column
from .._errors import ArgumentTypeError, EmptyBatchError, OutOfMemoryError, UnsupportedError

Trail = tuple[tuple[object, Hashable], ...]  # (container, key), from the first sample's top

_SHOWN_STEPS = 8


def _step(container: object, key: Hashable) -> str:
    if isinstance(container, tuple) and hasattr(container, "_fields"):
        return f".{container._fields[key]}"
    return f"[{key!r}]" if _tree.has_items(container) else f".{key}"


def type_name(value: object) -> str:
    kind = type(value)
    if value is None:
        return "None"
    return kind.__name__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__name__}"


def as_column(samples: Iterable[object]) -> Column:
    """A collate function's argument, checked."""
    if not isinstance(samples, (list, tuple)):
        if isinstance(samples, Mapping | str | bytes) or not (
            isinstance(samples, Iterable) or hasattr(samples, "__getitem__")
        ):
            raise ArgumentTypeError(f"expected a sequence of samples, got {type_name(samples)}")
        samples = list(samples)
    if not samples:
        raise EmptyBatchError("expected at least one sample, got an empty batch")
    return samples


def is_image(value: object) -> bool:
    """Whether this is a PIL image. Pillow need not be installed."""
    return any(kind.__module__ == "PIL.Image" for kind in type(value).__mro__)


def _differ_in_channels(one: Sequence[int], other: Sequence[int]) -> bool:
    """Whether these look like the shapes of a grey, an RGB or an RGBA image, and of another."""
    if not {3} <= {len(one), len(other)} <= {2, 3}:
        return False
    ends = ({shape[end] if len(shape) == 3 else 1 for shape in (one, other)} for end in (0, -1))
    return any(len(sizes) == 2 and sizes <= {1, 3, 4} for sizes in ends)


class Field(NamedTuple):
    """A column's position in the samples, and where its batch goes."""

    target: _core.Target
    trail: Trail = ()
    numbers: Sequence[int] | None = None  # each row's sample, where some were dropped

    def child(self, container: object, key: Hashable) -> "Field":
        return Field(self.target, (*self.trail, (container, key)), self.numbers)

    @property
    def path(self) -> _tree.Path:
        return tuple(key for _, key in self.trail)

    @property
    def name(self) -> str:
        steps = "".join(_step(*step) for step in self.trail[:_SHOWN_STEPS])
        return steps + "..." * (len(self.trail) > _SHOWN_STEPS)

    def sample(self, row: int) -> str:
        return f"sample {self.numbers[row] if self.numbers else row}"

    def at(self, row: int) -> str:
        """Such as "sample 17, field ['audio']"."""
        return f"{self.sample(row)}, field {self.name}" if self.trail else self.sample(row)

    def with_rule(self, rule: str) -> str:
        """The code that applies a rule to this field."""
        path = self.path
        if not path:
            return f"Collate(default={rule})"
        return f"Collate({{{path[0] if len(path) == 1 else path!r}: {rule}}})"

    def advice_on_shapes(self, expected: Sequence[int], got: Sequence[int]) -> str:
        pad = f"pad this field, use {self.with_rule('Pad()')}."
        if _differ_in_channels(expected, got):
            return (
                "If these are images, their channels differ, and padding would change their "
                f"colours: convert each to RGB in the dataset. Otherwise, to {pad}"
            )
        return f"To {pad}"

    def unsupported(
        self, column: Column, row: int, expected: str | None = None
    ) -> UnsupportedError:
        """The error for an item that cannot be batched, or not with the first."""
        item = column[row]
        if expected is None and row > 0:
            expected = f"{type_name(column[0])} as in {self.sample(0)}"
        if expected is None:
            expected = "a tensor, array, number, string, mapping, sequence or dataclass"
        if item is None and not self.trail:
            fix = "To leave such samples out, use Collate(drop_none=True)."
        elif is_image(item):
            fix = f"To batch images, use {self.with_rule('Stack(permute=(2, 0, 1))')}."
        else:
            fix = f"To get this field as a list, use {self.with_rule('Keep()')}."
            if item is None:
                fix += " To leave the sample out, return None for it and use drop_none=True."
        return UnsupportedError(
            f"{self.at(row)}: expected {expected}, got {type_name(item)}.\n{fix}"
        )

    def out_of_memory(self, rows: int) -> OutOfMemoryError:
        where = f"field {self.name}: " if self.trail else ""
        return OutOfMemoryError(
            f"{where}not enough memory for a batch of {rows} samples.\n"
            "Use a smaller batch_size, fewer workers or less prefetching, or keep fewer batches."
        )
