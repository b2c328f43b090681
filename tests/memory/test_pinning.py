"""Where nothing can be pinned. test_cuda.py has the rest."""

import pytest
import torch

from fastcollate import Collate, DataLoader
from fastcollate._memory import accelerator
from support import Numbered, assert_same, intact, modes, rows, without_accelerator


@without_accelerator
@modes()
def test_without_an_accelerator_warns_once_and_goes_on(mode):
    with pytest.warns(UserWarning, match="needs an accelerator") as caught:
        batches = list(DataLoader(Numbered(), 4, collate_fn=Collate(pin_memory=True), **mode))
    assert sum("accelerator" in str(warning.message) for warning in caught) == 1
    assert all(map(intact, batches))


def test_failure_to_pin_falls_back_to_the_pool(monkeypatch):
    def refuse(shape, dtype):
        raise RuntimeError("out of pinned memory")

    monkeypatch.setattr(accelerator, "can_pin", lambda: True)
    monkeypatch.setattr(accelerator, "empty_pinned", refuse)
    with pytest.warns(UserWarning, match="out of pinned memory"):
        assert_same(Collate(pin_memory=True)(rows()), torch.stack(rows()))
