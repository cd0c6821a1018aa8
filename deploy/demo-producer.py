"""Writes synthetic rider positions to a stream with `dim = 2` until it is stopped, and then deletes them all.

It reads the same settings as `streamproc worker`.
"""

import itertools
import signal
import sys
import threading
import uuid
from collections import deque

import numpy as np

from streamproc.client import Client, UserError

RIDERS_PER_SECOND = 1_000
RIDER_LIFETIME_SECONDS = 20
DISTRICT_COUNT = 6
ROTATION_SECONDS = 600


def generate_positions(rng: np.random.Generator, second: int) -> np.ndarray:
    """Return (RIDERS_PER_SECOND, 2) points around districts that rotate about the origin."""
    districts = rng.integers(DISTRICT_COUNT, size=RIDERS_PER_SECOND)
    angles = 2 * np.pi * (districts / DISTRICT_COUNT + second / ROTATION_SECONDS)
    return rng.normal(20 * np.column_stack([np.cos(angles), np.sin(angles)]))


def main() -> None:
    stop = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop.set())
    rng = np.random.default_rng()
    live_batches: deque[tuple[np.ndarray, list[str]]] = deque()
    with Client() as client:
        print(f"Writing to {client.config.topics.events}", flush=True)
        for second in itertools.count():
            ids = [uuid.uuid4().hex for _ in range(RIDERS_PER_SECOND)]
            live_batches.append((generate_positions(rng, second), ids))
            client.insert(*live_batches[-1])
            if len(live_batches) > RIDER_LIFETIME_SECONDS:
                client.delete(*live_batches.popleft())
            if stop.wait(1):
                break
        for points, ids in live_batches:
            client.delete(points, ids)


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(str(error))
