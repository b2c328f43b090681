"""Decides what the dispatcher does with each function or object that the user's code calls."""

import contextlib
import functools
import os
import site
import sys
import sysconfig
import types
from collections.abc import Callable
from typing import Any, cast

import torch

from .._compat import transforms
from .._errors import Declined
from .._guards import Guards, defining_module
from .._images.pipeline import Pipeline
from .._images.transform import Transform
from .pending import Twin
from .rewriting import Rewritten, rewrite
from .source import source_of

# Installed code that only opens images and passes them to transforms, as a user's own would.
_FOLLOWED_MODULES = (
    *("torchvision.datasets.", "torchvision.transforms.transforms"),
    *("timm.data.dataset", "torch.utils.data.dataset"),
    "fastcollate._bench.",  # whose datasets stand for a user's
)
_NEVER_FOLLOWED = {
    *("PIL", "cv2", "fastcollate", "numpy", "pandas", "scipy", "torch", "torchvision"),
    *sys.stdlib_module_names,
}
_STEP_PACKAGES = "torchvision", "timm"
_PATIENCE = 32  # calls in a row that have touched no image
_RETRY = 512  # One call in so many is still followed after that.
_MOST_KEPT = 256
_FREE_PIPELINES = 32


# Each returns None for a function that it does not know. It notes what it has relied on.
twin_finders: list[Callable[[types.FunctionType, Guards], Twin | None]] = []


def _find_twin(function: types.FunctionType, guards: Guards) -> Twin | None:
    if defining_module(function).startswith("PIL."):
        from .opening import twin_for

        return twin_for(function, guards)
    return next(filter(None, (find(function, guards) for find in twin_finders)), None)


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    folders = *sysconfig.get_paths().values(), *site.getsitepackages(), site.getusersitepackages()
    libraries = (each for each in folders if "lib" in os.path.normcase(each).lower())
    return tuple(os.path.join(each, "") for each in libraries)


def is_installed(code: types.CodeType) -> bool:
    """Returns whether the code belongs to Python or to an installed package."""
    return code.co_filename.startswith((*_installed_folders(), "<frozen"))


class Followed:
    """A Python function whose calls can be redirected.

    Following costs about a microsecond for each call inside. So a function that never touches an
    image soon runs as it is again.
    """

    def __init__(self, function: types.FunctionType, needs_image: bool, dispatcher: object) -> None:
        self.needs_image, self.idle_calls = needs_image, 0
        self._code, self._dispatcher = function.__code__, dispatcher
        self._rewritten: Rewritten | str | None = None

    def rewritten(self, function: types.FunctionType) -> Rewritten | str:
        """Returns the copy of the code, or the reason why there is none."""
        if self._rewritten is None:
            try:
                self._rewritten = rewrite(source_of(function), self._dispatcher)
            except Declined as declined:
                self._rewritten = str(declined)
        return self._rewritten

    def is_worth_it(self) -> bool:
        """Counts one more call that has no image among its arguments."""
        self.idle_calls += 1
        return self.idle_calls <= _PATIENCE or self.idle_calls % _RETRY == 0


def is_called_plainly(module: torch.nn.Module) -> bool:
    """Returns whether calling a module runs its class's ``forward`` and nothing else."""
    own = vars(module)
    hooks = *map(own.get, transforms.CALL_ATTRIBUTES), *transforms.GLOBAL_HOOKS
    is_patched = "forward" in own or type(module).__call__ is not torch.nn.Module.__call__
    return not (is_patched or any(hooks)) and defining_module(module.__call__).startswith("torch.")


def is_library_step(step: Any) -> bool:
    """Returns whether it is a library's transform, or a ``Sequential`` that starts with one."""
    if type(step) is torch.nn.Sequential:
        return is_library_step(next(iter(step), None))
    return type(step).__module__.partition(".")[0] in _STEP_PACKAGES or type(step) is Transform


class Callees:
    """What is known of the things that one dataset's or step's code calls. Threads may share it.

    Args:
        package: Its functions are followed even if it is installed, since the user has written it.
        step: The step whose own code this is for. It must not get a pipeline that holds it.
    """

    def __init__(self, package: str, dispatcher: object, step: object = None) -> None:
        self._package, self._dispatcher, self._step = package, dispatcher, step
        self._followed: dict[int, tuple[types.CodeType, Followed | None]] = {}
        self._twins: dict[types.FunctionType, tuple[Guards, Twin | None]] = {}
        self._pipelines: dict[int, tuple[Guards, Pipeline]] = {}
        self._credit = _FREE_PIPELINES * _RETRY  # in calls, of which building one costs `_RETRY`
        self.first_arguments: dict[object, str] = {}  # of each call on a cached image, or ""
        self.uses = 0  # how often redirected code has opened or transformed an image
        self.by_copy: dict[int, Followed] = {}  # by the id of the rewritten code

    def followed(self, function: types.FunctionType) -> Followed | None:
        """Returns the account of a function, or None if its code is no business of ours."""
        if (entry := self._followed.get(id(code := function.__code__))) is None:
            if len(self._followed) >= 4 * _MOST_KEPT:
                self._followed.clear()
                self.by_copy.clear()
            entry = self._followed[id(code)] = code, self._consider(function)
        return entry[1]

    def _consider(self, function: types.FunctionType) -> Followed | None:
        module = defining_module(function)
        package = module.partition(".")[0]
        installed = is_installed(function.__code__)
        if module.startswith(_FOLLOWED_MODULES):
            return Followed(function, False, self._dispatcher)
        if package == "fastcollate" or (installed and package in _NEVER_FOLLOWED):
            return None
        return Followed(function, installed and package != self._package, self._dispatcher)

    def twin(self, function: types.FunctionType) -> Twin | None:
        """Returns the twin of a library's function, unless something that it calls is patched."""
        entry = self._twins.get(function)
        if entry is None or not entry[0].hold():
            if not defining_module(function).startswith(("PIL.", "torchvision.")):
                return None
            guards, found = Guards(), None
            with contextlib.suppress(Declined):
                found = _find_twin(function, guards)
            if len(self._twins) >= _MOST_KEPT:
                self._twins.clear()
            entry = self._twins[function] = guards, found
        return entry[1]

    def trusts_pillow(self) -> bool:
        """Returns whether nothing of Pillow's that a kernel stands for is patched."""
        from PIL import ImageOps

        return self.twin(cast(types.FunctionType, ImageOps.invert)) is not None

    def pipeline(self, step: Any) -> Pipeline | None:
        """Returns the pipeline of a library's transform, or None if the object is to be called.

        A transform that is built or edited for each sample would never repay the building of one.
        So only the first few are free, and after those we build one now and then.
        """
        entry = self._pipelines.get(key := id(step))
        if entry is not None and entry[0].hold():
            return entry[1]
        if not is_library_step(step) or step is self._step:
            return None
        self._credit = min(self._credit + 1, _FREE_PIPELINES * _RETRY)
        if self._credit < _RETRY:
            return None
        self._credit -= _RETRY
        guards = Guards()
        guards.attribute(step, "__class__")  # which keeps its id its own
        if len(self._pipelines) >= _MOST_KEPT:
            self._pipelines.clear()
        self._pipelines[key] = guards, (pipeline := Pipeline(step, guards))
        return pipeline
