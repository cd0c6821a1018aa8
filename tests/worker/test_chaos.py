"""The short form of `python -m benchmarks.chaos`."""

import pytest

from benchmarks.chaos.events_workload import EventsWorkload
from benchmarks.chaos.faults import get_fault_kinds
from benchmarks.chaos.run import run_chaos
from benchmarks.chaos.table_workload import TableWorkload
from benchmarks.chaos.traffic import Subscriber
from benchmarks.chaos.window_workload import WindowWorkload
from tests.worker.java import require_java


@pytest.mark.kafka
@pytest.mark.timeout(600)  # a first run fetches Kafka and compiles the kernels
@pytest.mark.parametrize(
    ("workload", "kinds"),
    [
        (EventsWorkload(0), get_fault_kinds(EventsWorkload)),
        (
            TableWorkload(0, is_keyed=True, window_seconds=15),
            ["kill", "lost disk", "aborted transaction", "invalid records"],
        ),
        (
            WindowWorkload(0, window_seconds=15),
            ["kill", "pause leader", "added partition", "invalid records"],
        ),
    ],
    ids=["events", "keyed-table", "window"],
)
def test_sketch_is_exact_after_faults(workload, kinds, tmp_path):
    require_java()
    report = run_chaos(workload, tmp_path, seed=0, faults=len(kinds), events=5_000 * len(kinds), kinds=kinds)
    assert not report.problems, f"{report}\nThe logs are in {tmp_path}"
    assert report.faults.keys() == set(kinds)


@pytest.mark.parametrize(
    ("sequence", "offsets", "regressions"),
    [(6, {"0": 9, "1": 4, "2": 0}, 0), (5, {"0": 9, "1": 4}, 1), (6, {"0": 99, "1": 3}, 1), (6, {"0": 9}, 1)],
)
def test_subscriber_detects_regressions(sequence, offsets, regressions):
    subscriber = Subscriber(cluster=None)
    subscriber.record_clustering({"sequence": 5, "offsets": {"0": 9, "1": 4}})
    subscriber.record_clustering({"sequence": sequence, "offsets": offsets})
    assert len(subscriber.regressions) == regressions
