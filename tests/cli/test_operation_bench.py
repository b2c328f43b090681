"""The contenders of each `operation-*` workload do the same work."""

import numpy as np
import pytest

from fastcollate._bench import catalog, operations, peers
from fastcollate._bench.operations import OPENCV, PILLOW
from fastcollate._bench.workload import OURS


@pytest.mark.parametrize("workload", operations.workloads(), ids=lambda workload: workload.name)
def test_contenders_make_the_same_picture(workload):
    if reason := catalog.obstacle(workload):
        pytest.skip(reason)
    photo = workload.data(1)
    made = {name: np.atleast_3d(way(photo).step()) for name, way in workload.contenders.items()}
    np.testing.assert_array_equal(made[OURS][..., :3], made[PILLOW])
    if OPENCV in made:  # It rounds in its own way, and puts a pixel's centre elsewhere.
        assert np.abs(made[OPENCV].astype(int) - made[PILLOW]).mean() < 4


def test_missing_opencv_is_left_out_with_the_reason(monkeypatch):
    monkeypatch.setattr(peers, "missing", lambda name: ((name, "not installed"),))
    blur = next(each for each in operations.workloads() if each.name == "operation-blur")
    assert list(blur.contenders) == [OURS, PILLOW]
    assert [goal.baselines for goal in blur.goals] == [(PILLOW,)]
    assert blur.left_out == (("opencv-python-headless", "not installed"),)
