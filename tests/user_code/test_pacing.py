"""The choice between redirecting a dataset's calls and running them as they are."""

import pytest

from fastcollate._user_code import pacing


@pytest.mark.parametrize(
    ("redirected", "own", "has_deferred", "least", "most"),
    [
        (1e-4, 3e-4, True, 999, 999),  # One batch is the trial.
        (2e-4, 1e-4, True, 5, 12),
        (2e-3, 9e-3, True, 1000, 1000),
        (2e-3, 2e-3, False, 4, 12),
    ],
)
def test_the_faster_way_gets_nearly_all_batches(
    monkeypatch, redirected, own, has_deferred, least, most
):
    monkeypatch.setattr(pacing, "CHEAP_SECONDS", 6e-4)
    paced, count = pacing.Pacing(), 0
    for _ in range(1000):
        if paced.redirects():
            paced.note_redirected(redirected, has_deferred)
            count += 1
        else:
            paced.note_as_it_is(own)
    assert least <= count <= most
