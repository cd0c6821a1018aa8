"""The leader's periodic comparison of the live points with the baseline of [drift]."""

import logging
import math
import threading
import time

from sketches import Coreset
from sketches.clustering.deadline import time_limit
from streamproc.config import Config
from streamproc.config_tables import parse_duration
from streamproc.drift_records import Drift
from streamproc.errors import UserError
from streamproc.results import QUERY_ERRORS
from streamproc.results.drift import build_drift_record
from streamproc.saved_clusterings import load_clusterings

log = logging.getLogger(__name__)


class DriftTracker:
    """Measures on a thread of its own, so that the scheduled clusterings do not wait for its solves.

    Attributes:
        latest: The result of the last measurement, or None if there is none or it failed.
    """

    def __init__(self, config: Config) -> None:
        self._path, self._seed = config.drift.baseline, config.points.seed
        self._pause_seconds = parse_duration(config.drift.every)
        self._due_at = 0.0 if self._path else math.inf
        self._closed = threading.Event()
        self.latest: Drift | None = None

    def submit_coreset(self, coreset: Coreset, point_count: int) -> None:
        """Start a measurement if one is due. Only one thread may call it."""
        if time.monotonic() >= self._due_at:
            self._due_at = math.inf
            arguments = coreset, point_count
            threading.Thread(target=self._measure_drift, args=arguments, name="streamproc-drift").start()

    def close(self) -> None:
        """Cancel the running measurement."""
        self._closed.set()

    def _measure_drift(self, coreset: Coreset, point_count: int) -> None:
        drift = None
        try:
            # The file is read each time, so replacing it after a retraining needs no restart.
            if (baseline := load_clusterings(self._path or "").get(None)) is None:
                raise UserError("it has a clustering for each key, but this stream has no keys")
            with time_limit(math.inf, self._closed):
                drift = build_drift_record(baseline, coreset, point_count, self._seed)
        except (UserError, *QUERY_ERRORS) as error:
            if not self._closed.is_set():
                log.warning("Cannot measure drift against %s: %s", self._path, error)
        finally:
            self.latest, self._due_at = drift, time.monotonic() + self._pause_seconds
