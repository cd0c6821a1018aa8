"""Raises KeyboardInterrupt at chosen lines of the library, as Ctrl-C can."""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

import sketches

PACKAGE_DIRECTORY = str(Path(sketches.__file__).parent)


def trace_lines(action, on_line):
    def trace_frame(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE_DIRECTORY):
            return None
        if event == "line":
            on_line((frame.f_code.co_filename, frame.f_lineno))
        return trace_frame

    previous_trace = sys.gettrace()
    sys.settrace(trace_frame)
    try:
        action()
    finally:
        sys.settrace(previous_trace)


def generate_interrupted(create, action, modules, seed=0):
    """For each line of `modules` that `action(create())` runs, yield an object that was interrupted there."""
    action(create())  # fills the caches, so that all later runs execute the same lines
    target, lines = create(), []
    trace_lines(lambda: action(target), lines.append)
    indices_by_line = defaultdict(list)
    for index, line in enumerate(lines):
        if Path(line[0]).stem in modules:
            indices_by_line[line].append(index)
    assert indices_by_line
    rng = np.random.default_rng(seed)
    for indices in indices_by_line.values():
        yield interrupt_action(create(), action, rng.choice(indices))


def interrupt_action(target, action, line_index):
    indices = iter(range(line_index, -1, -1))

    def count_down(_):
        if next(indices, None) == 0:
            raise KeyboardInterrupt

    try:
        trace_lines(lambda: action(target), count_down)
    except KeyboardInterrupt:
        return target
    raise AssertionError(f"the action ended before line {line_index}")
