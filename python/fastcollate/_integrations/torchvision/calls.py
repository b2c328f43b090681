"""Says what runs in place of torchvision's functions where the user's own code calls them."""

import functools
import os
import types

from torchvision.datasets import folder

from ..._guards import Guards
from ..._images.patches import guard_pillow
from ..._images.pillow import opens_as_written
from ..._user_code.opening import as_pending, pending_file
from ..._user_code.pending import Role, Twin
from . import patches
from .functions import MODULES, WAYS
from .twins import twin_of


def twin_for(function: types.FunctionType, guards: Guards) -> Twin | None:
    """Returns the twin of a function, or raises `Declined` if that would bypass a patch."""
    if function is guards.attribute(folder, "pil_loader"):

        def load(*arguments: object, **options: object) -> object:
            is_path = len(arguments) == 1 and isinstance(arguments[0], (str, os.PathLike))
            if options or not (is_path and opens_as_written()):
                return as_pending(function(*arguments, **options))
            return pending_file(arguments[0], "RGB", functools.partial(function, arguments[0]))

        return Twin(load, Role.OPENS)
    if not function.__module__.startswith(MODULES):
        return None
    if function.__name__ not in WAYS and not function.__name__.startswith("get_"):
        return None
    patches.guard_calls(function, guards, set())
    if function.__name__ not in WAYS:
        return Twin(function, Role.MEASURES)
    guard_pillow(guards)
    patches.guard_return_type(guards)
    return Twin(twin_of(function), Role.RECORDS)
