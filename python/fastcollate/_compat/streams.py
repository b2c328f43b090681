"""The private attributes of Hugging Face's ``IterableDataset``, which resuming needs."""

# The steps of a pipeline whose saved states lose nothing. A shuffle's leaves out its buffer.
_EXACT_STEPS = {
    "ArrowExamplesIterable",
    "ExamplesIterable",
    "FilteredExamplesIterable",
    "FormattedExamplesIterable",
    "MappedExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
}
_LOADED_STATE = "_starting_state_dict"


def is_hugging_face(stream: object) -> bool:
    """Returns whether the stream's ``state_dict`` is that of Hugging Face's class."""
    method = getattr(type(stream), "state_dict", None)
    return getattr(method, "__module__", None) == "datasets.iterable_dataset"


def state_is_exact(stream: object) -> bool:
    """Returns False for a stream whose own state is known not to bring it back to its place."""
    if not is_hugging_face(stream):
        return True
    step = getattr(stream, "_ex_iterable", stream)
    while step is not None:
        if type(step).__name__ not in _EXACT_STEPS or getattr(step, "batched", False):
            return False
        step = getattr(step, "ex_iterable", None)
    return True


def would_repeat_a_state(stream: object) -> bool:
    """Returns whether the stream has no loaded state, and would apply one at every ``iter``."""
    return is_hugging_face(stream) and vars(stream).get(_LOADED_STATE) is None


def forget_loaded_state(stream: object) -> None:
    """Has such a stream start at its beginning from the next ``iter`` on."""
    vars(stream)[_LOADED_STATE] = None
