"""Loader states of format version 1, as the release at commit 21f8b53 saved them."""

from pathlib import Path

import pytest
import torch

import stored_states
from resuming import seed, stored
from support import assert_same

STATES = Path(__file__).parents[1] / "stored/states-21f8b53.pt"


@pytest.mark.parametrize("name", stored_states.LOADERS)
@pytest.mark.parametrize("saved_again", [False, True])
def test_stored_state_gives_the_unbroken_run(name, saved_again):
    state = torch.load(STATES, weights_only=True)[name]
    assert state["version"] == 1
    loader, batches = stored_states.start(name)
    expected = [*batches, *loader, *loader][: 12 if state["finished"] else None]
    make = stored_states.LOADERS[name][0]
    seed(1)
    (resumed := make()).load_state_dict(state)
    if saved_again:
        state = stored(resumed.state_dict())
        (resumed := make()).load_state_dict(state)
    got = [*resumed, *resumed, *resumed][: len(expected)]
    assert_same(got, expected)
