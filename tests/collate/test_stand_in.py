"""The collate function of an optimized loader has the attributes of the one that it replaces."""

import copy
import inspect
import pickle

import pytest
import torch
from torch.utils.data import DataLoader

import fastcollate
from fastcollate._collate.replacement import Declined, Replacement
from fastcollate._collate.request import request_for
from fastcollate._collate.stand_in import state_of
from support import assert_same


class Scaling:
    def __call__(self, samples):
        return torch.tensor(samples) * getattr(self, "scale", 1)


class Declining(Replacement):
    library = "tests"

    def _natively(self, samples, target):
        raise Declined("always")


def intercepting(function):
    return fastcollate.optimize(DataLoader([], collate_fn=function)).collate_fn


stand_ins = pytest.mark.parametrize("stand_in_for", [intercepting, Declining])
# Most of these are names that a stand-in, or Collate, uses itself.
NAMES = ["scale", "original", "library", "fields", "default", "pin_memory", "threads", "pause"]


@stand_ins
@pytest.mark.parametrize("name", [*NAMES, "_natively", "_pause", "__name__", "__wrapped__"])
def test_any_attribute_is_set_read_and_deleted_on_the_original(stand_in_for, name):
    function = stand_in_for(original := Scaling())
    assert not hasattr(function, name)
    setattr(function, name, 3)
    assert vars(original) == vars(function) == {name: 3}
    assert (getattr(function, name), name in dir(function)) == (3, True)
    assert_same(function([1, 2]), original([1, 2]))
    delattr(function, name)
    assert vars(original) == {}
    with pytest.raises(AttributeError):
        delattr(function, name)


@stand_ins
@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))]
)
def test_copy_has_attributes_of_its_own(stand_in_for, duplicate):
    function = stand_in_for(Scaling())
    function.scale = 3
    other = duplicate(function)
    assert (type(other), other([1]).item()) == (type(function), 3)
    other.scale = 5
    assert (function([1]).item(), other([1]).item()) == (3, 5)


def test_function_keeps_its_name_and_signature():
    def scaled(samples, scale=2):
        """Scales."""

    function = intercepting(scaled)
    assert (function.__name__, function.__doc__) == ("scaled", "Scales.")
    assert inspect.signature(function) == inspect.signature(scaled)


def test_copy_that_pins_shares_the_original_and_sets_nothing_on_it():
    function = Declining(original := Scaling())
    pinning = request_for(function).always_pinning()
    assert state_of(pinning)["original"] is original
    assert [request_for(each).collate.pin_memory for each in (function, pinning)] == [None, True]
    assert vars(original) == {}
