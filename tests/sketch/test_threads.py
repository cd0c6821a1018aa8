import copy
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sketches import Sketch, threads
from sketches.errors import InvalidInputError
from sketches.threads import call_with_threads, get_thread_count, map_ranges, map_tasks


def count_concurrent_threads(thread_count):
    barrier = threading.Barrier(thread_count, timeout=60)

    def get_thread_id(_):
        barrier.wait()
        return threading.get_ident()

    return len(set(call_with_threads(thread_count, map_tasks, get_thread_id, range(thread_count))))


def test_tasks_run_concurrently():
    assert count_concurrent_threads(3) == 3


def test_tasks_inherit_the_context_and_do_not_nest():
    with np.errstate(over="raise"):
        results = call_with_threads(
            2, map_tasks, lambda _: (get_thread_count(), np.geterr()["over"]), range(4)
        )
    assert results == [(1, "raise")] * 4


def test_earliest_exception_is_raised_after_running_tasks_end():
    has_failed = threading.Event()

    def raise_key_error(index):
        if index == 0:
            has_failed.wait(60)
        has_failed.set()
        raise KeyError(index)

    with pytest.raises(KeyError, match="0"):
        call_with_threads(2, map_tasks, raise_key_error, range(5))


@pytest.mark.parametrize("count", [0, 19, 20, 79, 5000])
def test_ranges_cover_the_input_whatever_the_thread_count(count):
    ranges = call_with_threads(1, map_ranges, range, count, 10)
    assert ranges == call_with_threads(3, map_ranges, range, count, 10)
    assert [index for indices in ranges for index in indices] == list(range(count))
    assert min(map(len, ranges)) >= min(count, 10)


def test_concurrent_callers_get_their_own_results():
    def multiply_range(factor):
        return call_with_threads(2, map_tasks, factor.__mul__, range(50))

    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(multiply_range, range(40)))
    assert results == [[factor * index for index in range(50)] for factor in range(40)]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_starts_its_own_workers(monkeypatch):
    monkeypatch.setattr(threads, "_worker_ids", {1, 2})  # workers that are running in the parent
    if not (process_id := os.fork()):
        thread_count = 0
        try:
            thread_count = count_concurrent_threads(2)
        finally:
            os._exit(thread_count)
    assert os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]) == 2


def test_environment_variable_sets_the_default(monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "7")
    assert threads._detect_thread_count.__wrapped__() == 7
    monkeypatch.setenv("NUMBA_NUM_THREADS", "0")
    with pytest.raises(InvalidInputError, match="NUMBA_NUM_THREADS"):
        threads._detect_thread_count.__wrapped__()


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "1600000 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
    ],
)
def test_container_quota_limits_the_default(files, expected, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    monkeypatch.setattr(threads, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 8)
    assert threads._detect_thread_count.__wrapped__() == expected


def test_sketch_thread_count_is_validated_and_copied_but_not_stored():
    sketch = Sketch(dim=2, threads=3)
    assert sketch.copy().threads == copy.deepcopy(sketch).threads == 3
    assert sketch.to_bytes() == Sketch(dim=2).to_bytes()
    with pytest.raises(InvalidInputError, match="threads must be an integer of at least 1, not 0"):
        Sketch(dim=2, threads=0)
