"""Window mode for timestamps in log order: each record is added on arrival, and subtracted when it expires."""

from collections.abc import Callable

from msgspec.structs import replace

from streamproc.checkpoint import CheckpointHeader
from streamproc.config import Config
from streamproc.interfaces import ShardBatch
from streamproc.pipeline.modes.events import EventShard, apply_records
from streamproc.pipeline.modes.restore import RestoredShard
from streamproc.protocol import Rejected


class WindowShard(EventShard):
    """A `Shard` whose sketch covers the records from the window's start up to `offsets`.

    It keeps no rows, so it passes each cutoff to `request_cutoff`, and its reader then sends the expired records.
    """

    def __init__(
        self, config: Config, restored: RestoredShard, request_cutoff: Callable[[int], None]
    ) -> None:
        super().__init__(config, restored)
        self._window, self._cutoff = restored.header.span, restored.header.cutoff
        self._request_cutoff = request_cutoff

    def advance_cutoff(self, cutoff_ms: int) -> None:
        self._request_cutoff(cutoff_ms)

    def apply_batch(self, batch: ShardBatch) -> list[Rejected]:
        rejected = super().apply_batch(batch)
        if batch.expiry is not None:
            expired_records, self._window, cutoff_ms = batch.expiry
            self._cutoff = None if cutoff_ms is None else cutoff_ms / 1000
            if len(expired_records):  # their rejects were reported on arrival
                apply_records(self._sketch, expired_records, self._config, sign=-1)
        return rejected

    def create_header(self) -> CheckpointHeader:
        return replace(super().create_header(), span=self._window, cutoff=self._cutoff)
