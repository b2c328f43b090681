"""Every workload under pytest-benchmark: ``pytest bench -k images``."""

import pytest

from fastcollate._bench import allocators, catalog, equality
from fastcollate._bench.runner import Runner


class Clock:
    """Advances by what the contender's own process measured, so the times are per batch."""

    now = 0.0

    @classmethod
    def read(cls):
        return cls.now


CASES = [
    pytest.param(workload, entry, id=f"{workload.name}-{entry}")
    for workload in catalog.workloads()
    for entry in workload.entries(allocators.available())
]


@pytest.mark.timeout(900)
@pytest.mark.benchmark(timer=Clock.read)
@pytest.mark.parametrize(("workload", "entry"), CASES)
def test_workload(benchmark, workload, entry):
    workload = workload.fitted()
    benchmark.group = workload.title
    with Runner(workload, entry) as runner:
        runner.warm_up()

        def one_round():
            Clock.now += runner.round()

        benchmark.pedantic(one_round, rounds=7)
        if benchmark.enabled:
            result = runner.summary()
            speed = workload.batch_bytes / result.seconds / 1e9
            benchmark.extra_info.update(result._asdict(), gb_per_second=speed)
    assert Clock.now > 0


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "workload", [pytest.param(w, id=w.name) for w in catalog.workloads() if w.checks_batches]
)
def test_batches_equal_torchs(workload):
    equality.check_batches(workload.fitted())
