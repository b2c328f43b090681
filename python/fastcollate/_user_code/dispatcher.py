"""Runs the user's code with its calls redirected. `rewriting` explains what the code asks of it.

Opening, converting and transforming an image give pending values. Plain Python functions are
followed, which means that their calls are redirected too. Everything else gets real values.
"""

import abc
import inspect
import io
import operator
import threading
import types
from collections.abc import Callable, Iterator
from functools import partial, partialmethod
from typing import Any, NamedTuple

import numpy as np
import torch

from .._images import cache
from .._images.deferred import type_of
from .._images.pipeline import Pipeline, unusual_settings
from .._readers.early_copy import LEAST_ROW_BYTES
from .callees import Callees, is_called_plainly
from .pending import Pending, PrivateContainers, Role, Twin
from .source import function_with
from .tensor_methods import OPERATORS
from .worth import function_gains_nothing, pipeline_gains_nothing

_FIXED_CALLS = {"convert", "copy", "resize", "center_crop", "exif_transpose", "to_grayscale"}
_Arguments = tuple[Any, ...]
_Options = dict[str, Any]
_Choice = Callable[[], object]  # which the user's frame calls
_CHECKS_BY_CLASS = [vars(each)["__instancecheck__"] for each in (type, abc.ABCMeta)]


class Session(PrivateContainers):
    """One run of redirected code, on one thread.

    Attributes:
        borrowed: The ndarrays whose memory tensors have borrowed, by address.
        needs_pixels: Where the code has last had a recipe executed, if it has.
    """

    def __init__(self, callees: Callees) -> None:
        super().__init__()
        self.callees = callees
        self.borrowed: dict[int, Any] = {}
        self.needs_pixels = ""
        self._in_inference: bool | None = None  # before the first context, once there has been one

    def before_context(self) -> None:
        """Prepares for a ``with`` statement, which may change torch's settings."""
        self.execute_tensor_steps()
        if self._in_inference is None:
            self._in_inference = torch.is_inference_mode_enabled()

    def settings_have_changed(self) -> bool:
        """Returns whether a step that is recorded now would be executed under other settings."""
        if self._in_inference is None:
            return False
        return self._in_inference != torch.is_inference_mode_enabled() or bool(unusual_settings())


class _Current(threading.local):
    session: Session


_current = _Current()


class session_for:
    """Makes a new session current. A generator here would assign to the user's frozen exception."""

    def __init__(self, callees: Callees) -> None:
        self._session = Session(callees)

    def __enter__(self) -> Session:
        self._outer: Any = vars(_current).get("session")
        _current.session = self._session
        return self._session

    def __exit__(self, *_: object) -> None:
        _current.session = self._outer


def _user_frames() -> Iterator[types.FrameType]:
    """Yields the frames of the redirected code that is running, from the innermost on."""
    frame, copies, strangers = inspect.currentframe(), _current.session.callees.by_copy, 0
    while frame is not None and strangers < 8:
        if id(frame.f_code) in copies:
            strangers = 0
            yield frame
        strangers += 1
        frame = frame.f_back


def _note_use() -> None:
    """Keeps the functions that have led to an image on the list of those that are followed."""
    callees = _current.session.callees
    callees.uses, copies = callees.uses + 1, callees.by_copy
    for frame in _user_frames():
        if (followed := copies.get(id(frame.f_code))) is not None:
            followed.idle_calls = 0


def _real(value: Any) -> Any:
    session = _current.session
    if not (isinstance(value, Pending) or id(value) in session.by_id):
        return value
    if session.has_work_waiting(value) and (frame := next(_user_frames(), None)) is not None:
        session.needs_pixels = (
            f"needs the pixels at {frame.f_code.co_filename}, line {frame.f_lineno}"
        )
    return session.made_real(value)


def _as_it_is(function: Any, arguments: _Arguments, options: _Options) -> partial[object]:
    if options:
        options = {name: _real(value) for name, value in options.items()}
    return partial(function, *map(_real, arguments), **options)


def _opening(function: Callable[..., object], /, *arguments: object, **options: object) -> object:
    if isinstance(result := function(*arguments, **options), Pending):
        _note_use()
    return result


def _recording(function: Callable[..., object], /, *arguments: object, **options: object) -> object:
    _note_use()
    return _current.session.adopted(function(*arguments, **options))


def _for_recording(value: object, keeps_tensors: bool) -> object:
    """Returns a deferred image for a pending one.

    A step may return a view of a tensor, or edit it in place. So most get the real tensor.
    """
    if isinstance(value, Pending) and (keeps_tensors or value.is_image):
        return value.deferred()
    return _real(value)


def _by_twin(twin: Twin, function: Any, arguments: _Arguments, options: _Options) -> _Choice:
    if twin.role is Role.OPENS:
        return _as_it_is(partial(_opening, twin.function), arguments, options)
    if not arguments or function_gains_nothing(arguments[0]):
        return _as_it_is(function, arguments, options)
    if twin.role is Role.MEASURES:
        first = arguments[0]
        image = first.measurable() if isinstance(first, Pending) else _real(first)
        return _as_it_is(partial(function, image), arguments[1:], options)
    in_place = arguments[3] if len(arguments) > 3 else options.get("inplace", False)
    is_pure = function.__name__ == "normalize" and in_place is False
    image = _for_recording(arguments[0], is_pure)
    record = _as_it_is(partial(_recording, twin.function, image), arguments[1:], options)
    return _in_every_epoch(
        function.__name__, arguments[0], record, (record.args[2:], record.keywords)
    )


def _by_pipeline(pipeline: Pipeline, arguments: _Arguments) -> _Choice:
    is_pure = not pipeline.may_edit_input and all(s.name == "Normalize" for s in pipeline.steps)

    def run() -> object:
        inputs = [_for_recording(each, is_pure) for each in arguments]
        try:
            return _recording(pipeline, *inputs)
        finally:
            pipeline.count_hand_overs()

    return run


def _in_every_epoch(name: str, owner: object, record: partial[object], given: object) -> _Choice:
    """Tells a cached image's recipe whether the call is likely to be the same in the next epoch.

    That holds for a conversion or a resize, unless it has been seen with other arguments.
    """
    recipe = owner.recipe if isinstance(owner, Pending) else None
    if cache.active.store is None or (recipe is not None and not recipe.is_fixed):
        return record
    count = 0 if recipe is None else len(recipe.operations)
    seen, frame = _current.session.callees.first_arguments, next(_user_frames(), None)
    place = name, frame and (frame.f_code, frame.f_lasti)
    if seen.setdefault(place, text := repr(given)) != text:
        seen[place] = ""
    is_fixed = name in _FIXED_CALLS and seen[place] == text

    def call() -> object:
        result = record()
        if isinstance(result, Pending) and result is not owner and (made := result.recipe):
            made.is_fixed &= is_fixed
            if made.is_fixed:
                made.mark_fixed(count)
        return result

    return call


class _Method(NamedTuple):
    """A method of a pending value. It is looked up late, since an argument may edit the image."""

    owner: Pending
    name: str


def _by_method(method: _Method, arguments: _Arguments, options: _Options) -> _Choice:
    (owner, name), given = method, _as_it_is(_recording, arguments, options)
    if owner.has_method(name) and _current.session.callees.trusts_pillow():
        record = partial(_recording, owner.method(name), *given.args, **given.keywords)
        return _in_every_epoch(name, owner, record, (given.args, given.keywords))
    return choose(getattr(_real(owner), name), given.args, given.keywords)


class _Operand:
    """A pending tensor on one side of an operator that has a number on its other side."""

    def __init__(self, owner: Pending) -> None:
        self._owner = owner

    def operate(self, name: str, number: float) -> object:
        return _by_method(_Method(self._owner, name), (number,), {})()


for _name in OPERATORS:
    setattr(_Operand, _name, partialmethod(_Operand.operate, _name))


def follow(function: types.FunctionType, arguments: _Arguments, options: _Options) -> _Choice:
    """Returns a call of the function's redirected copy, or of the function itself."""
    session = _current.session
    if (followed := session.callees.followed(function)) is None:
        return _as_it_is(function, arguments, options)
    if any(map(session.holds_pending, (*arguments, *options.values()))):
        followed.idle_calls = 0
    elif followed.needs_image or not followed.is_worth_it():
        return _as_it_is(function, arguments, options)
    if isinstance(rewritten := followed.rewritten(function), str):
        return _as_it_is(function, arguments, options)
    session.callees.by_copy[id(rewritten.code)] = followed
    copy = function_with(rewritten.code, function)
    if rewritten.holds_arguments:
        return partial(copy, *arguments, **options)
    return _as_it_is(copy, arguments, options)


def _builtin(function: Any, arguments: _Arguments, options: _Options) -> _Choice:
    private, first = _current.session.by_id, arguments[0] if arguments and not options else None
    if function is isinstance and len(arguments) == 2 and _are_classes(arguments[1]):
        if isinstance(first, Pending):
            return partial(issubclass, type_of(first.measurable()), arguments[1])
        if id(first) in private:
            return partial(function, *arguments)
    elif (function is len and id(first) in private) or id(function.__self__) in private:
        return partial(function, *arguments, **options)  # A private list lends only its `append`.
    elif (
        function is torch.from_numpy
        and type(first) is np.ndarray
        and first.nbytes >= LEAST_ROW_BYTES
    ):
        _current.session.borrowed[first.ctypes.data] = first
    return _as_it_is(function, arguments, options)


def _construction(kind: type, arguments: _Arguments, options: _Options) -> _Choice:
    first = arguments[0] if len(arguments) == 1 and not options else None
    is_copy = (kind is list or kind is tuple) and id(first) in _current.session.by_id
    if is_copy or (kind is dict and not arguments):
        return lambda: DISPATCHER.private(kind(*arguments, **options))
    if isinstance(first, Pending) and kind.__module__ == "PIL.ImageEnhance":
        from .pillow_calls import pending_enhancer

        if _current.session.callees.trusts_pillow() and (enhancer := pending_enhancer(kind, first)):
            return lambda: enhancer
    return _as_it_is(kind, arguments, options)


def _are_classes(value: object) -> bool:
    """Returns whether an object's class alone decides if it is an instance of these."""
    if type(value) is tuple:
        return all(map(_are_classes, value))
    return special_method(type(value), "__instancecheck__") in _CHECKS_BY_CLASS


def choose(function: Any, arguments: _Arguments, options: _Options) -> _Choice:
    """Returns what to call in place of ``function(*arguments, **options)``."""
    kind, callees = type(function), _current.session.callees
    if kind is types.BuiltinFunctionType:
        return _builtin(function, arguments, options)
    if kind is _Method:
        return _by_method(function, arguments, options)
    if _current.session.settings_have_changed():
        return _as_it_is(function, arguments, options)
    if kind is types.MethodType:
        return choose(function.__func__, (function.__self__, *arguments), options)
    if kind is types.FunctionType:
        if (twin := callees.twin(function)) is not None:
            return _by_twin(twin, function, arguments, options)
        return follow(function, arguments, options)
    if kind is partial:
        return choose(function.func, (*function.args, *arguments), function.keywords | options)
    if not callable(function):
        return function  # type: ignore[no-any-return]  # Calling it raises Python's own error.
    if isinstance(function, type):
        return _construction(function, arguments, options)
    if arguments and not options and (pipeline := callees.pipeline(function)) is not None:
        if pipeline_gains_nothing(pipeline, arguments[0]):
            return _as_it_is(function, arguments, options)
        return _by_pipeline(pipeline, arguments)
    is_module = isinstance(function, torch.nn.Module) and is_called_plainly(function)
    method = special_method(kind, "forward" if is_module else "__call__")
    if type(method) is types.FunctionType:
        return follow(method, (function, *arguments), options)
    return _as_it_is(function, arguments, options)


def special_method(kind: type, name: str) -> object:
    """Returns a method as its class stores it, so that a static one is not mistaken."""
    for base in kind.__mro__:
        if name in (members := vars(base)):
            return members[name]
    return None


class _Dispatcher:
    """The object that redirected code asks. Each method is named after what the code is doing."""

    real = staticmethod(_real)

    @staticmethod
    def call(function: object, /, *arguments: object, **options: object) -> _Choice:
        return choose(function, arguments, options)

    @staticmethod
    def call_to_convert(
        mode: object, function: object, /, *arguments: object, **options: object
    ) -> _Choice:
        """As `call`, for a result that is converted to that mode at once."""
        twin = type(function) is types.FunctionType and _current.session.callees.twin(function)
        if twin and twin.before_convert is not None:
            return _as_it_is(partial(_opening, twin.before_convert, mode), arguments, options)
        return choose(function, arguments, options)

    @staticmethod
    def item(owner: Any, key: object) -> _Choice:
        if not (type(key) in (int, str) and id(owner) in _current.session.by_id):
            owner = _real(owner)
            if type(method := special_method(type(owner), "__getitem__")) is types.FunctionType:
                return follow(method, (owner, key), {})
        return partial(operator.getitem, owner, key)

    @staticmethod
    def private(container: Any) -> object:
        """Takes note of a list, tuple or dict that the code has just built."""
        by_id = _current.session.by_id
        if type(container) is not tuple or any(
            isinstance(each, Pending) or id(each) in by_id for each in container
        ):
            by_id[id(container)] = container
        return container

    @staticmethod
    def container(value: object) -> Any:
        """Returns what to iterate over or to unpack, where the members will be held."""
        return value if id(value) in _current.session.by_id else _real(value)

    @staticmethod
    def stored(value: object, container: object, key: object) -> object:
        """Returns what to store in ``container[key]``."""
        is_private = type(key) in (int, str) and id(container) in _current.session.by_id
        return value if is_private else _real(value)

    @staticmethod
    def owner(value: object, name: str) -> object:
        """Returns the object from which to read an attribute."""
        is_told = isinstance(value, Pending) and value.tells(name)
        return value.measurable() if isinstance(value, Pending) and is_told else _real(value)

    @staticmethod
    def receiver(value: object, name: str) -> object:
        """Returns the object whose method is about to be called."""
        if isinstance(value, Pending):
            if value.has_method(name):
                return types.SimpleNamespace(**{name: _Method(value, name)})
        elif name == "append" and type(value) is list:
            return value
        return _real(value)

    @staticmethod
    def operand(value: object) -> object:
        """Returns the object to add, subtract, multiply or divide with a literal number."""
        if isinstance(value, Pending) and value.has_method("__add__"):
            return _Operand(value)
        return _real(value)

    @staticmethod
    def context(value: object) -> object:
        """Returns the object of a ``with`` statement."""
        if isinstance(value, Pending) and hasattr(value, "__enter__"):
            return value
        if not issubclass(type(value), io.IOBase):
            _current.session.before_context()
        return _real(value)


DISPATCHER = _Dispatcher()
