"""``default_collate_fn_map``, and what torch itself puts there."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from . import is_missing, private

Handler = Callable[..., Any]
_TYPES = {
    torch.Tensor: "tensor",
    np.ndarray: "numpy_array",
    (np.bool_, np.number, np.object_): "numpy_scalar",
    float: "float",
    int: "int",
    str: "str",
    bytes: "str",
}


def _find(name: str) -> Any:
    return private(f"torch.utils.data._utils.collate:{name}", "registered collate functions")


STOCK_HANDLERS: dict[Any, Handler] = {
    kind: _find(f"collate_{name}_fn") for kind, name in _TYPES.items()
}
HANDLERS: dict[Any, Handler] = _find("default_collate_fn_map")  # which users may edit at any time
if is_missing(HANDLERS):
    HANDLERS = STOCK_HANDLERS
elif is_missing(*STOCK_HANDLERS.values()):
    STOCK_HANDLERS = {kind: HANDLERS.get(kind, handler) for kind, handler in STOCK_HANDLERS.items()}


pad_sequence = private("torch._C:_nn.pad_sequence", "native padding in a collate function")
_frame = private("sys:_getframe", "native copies in default_collate")
_STACKS_TENSORS = getattr(STOCK_HANDLERS[torch.Tensor], "__code__", None)


def called_by_default_collate() -> bool:
    """For a function mode's handler: whether torch's own collation made the call."""
    caller = _frame(1).f_back if _frame else None
    return caller is not None and caller.f_code is _STACKS_TENSORS


def _look_up(handlers: dict[Any, Handler], item: object) -> Handler | None:
    if type(item) in handlers:
        return handlers[type(item)]
    for kind, handler in handlers.items():
        if isinstance(item, kind):
            return handler
    return None


def anything_registered() -> bool:
    return HANDLERS != STOCK_HANDLERS


def keeps_strings() -> bool:
    return HANDLERS.get(str) is STOCK_HANDLERS[str]


def registered_handler(item: object) -> Handler | None:
    """The function that ``default_collate`` would call for this item, unless it is torch's own."""
    handler = _look_up(HANDLERS, item)
    if handler is None or handler is not _look_up(STOCK_HANDLERS, item):
        return handler
    # Torch passes ndarrays on to the handler for tensors.
    if (
        isinstance(item, np.ndarray)
        and HANDLERS.get(torch.Tensor) is not STOCK_HANDLERS[torch.Tensor]
    ):
        return handler
    return None
