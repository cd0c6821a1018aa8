"""The offset and reject accounting that the shards of all modes share."""

from abc import ABC, abstractmethod

from streamproc.batches import EventBatch, RecordBatch, Reject
from streamproc.checkpoint import Checkpoint, CheckpointHeader, StreamIdentity
from streamproc.config import Config
from streamproc.interfaces import Rows, ShardBatch
from streamproc.pipeline.decoders.columns import convert_table
from streamproc.protocol import Rejected
from streamproc.snapshot import AnySketch


def convert_rows(rows: Rows, config: Config) -> EventBatch:
    """Return `rows` as events. Invalid data is recorded in the result and does not raise."""
    return rows if isinstance(rows, EventBatch) else convert_table(rows, config)


class BaseShard(ABC):
    """A partial implementation of `Shard`, which documents the public methods.

    Between calls, `sketch` is a function of the records below `offsets`.
    """

    def __init__(self, config: Config, identity: StreamIdentity, number: int) -> None:
        self._config = config
        self.identity = identity
        self.number = number
        self.offsets: dict[int, int] = {}
        self.rejected_count = 0
        self.import_id: str | None = None
        self.saved_header: CheckpointHeader | None = None
        self.follows_clock = True
        self._counted_offsets: dict[int, int] = {}  # an earlier read has reported the rejects below these

    @property
    @abstractmethod
    def sketch(self) -> AnySketch: ...

    @abstractmethod
    def _apply_records(self, records: RecordBatch) -> list[Reject]:
        """Apply at least one record, and return at most one reject for each, in order."""

    @abstractmethod
    def _apply_rows(self, table: Rows) -> list[Reject]:
        """Apply the rows of `table`, and return the invalid ones in order."""

    def apply_batch(self, batch: ShardBatch) -> list[Rejected]:
        records, rejected = batch.records, []
        for index, reason in self._apply_records(records) if len(records) else ():
            partition, offset = int(records.partitions[index]), int(records.offsets[index])
            if offset >= self._counted_offsets.get(partition, 0):
                rejected.append(Rejected.from_record(reason, partition, offset, records.values[index]))
        self.rejected_count += len(rejected)
        for partition, offsets, reason in batch.unreadable:
            if offsets.start >= self._counted_offsets.get(partition, 0):
                rejected.append(Rejected(reason, partition, offsets.start, None))
                self.rejected_count += len(offsets)
        self.offsets |= batch.offsets
        return rejected

    def apply_rows(self, table: Rows) -> list[Rejected]:
        first_row = self.offsets.get(0, 0)
        rejects = self._apply_rows(table)
        self.offsets[0] = first_row + len(table)
        self.rejected_count += len(rejects)
        return [Rejected(reason, 0, first_row + index, None) for index, reason in rejects]

    def inherit_rejects(self, header: CheckpointHeader) -> None:
        """Do not report or count again the rejects that the checkpoint of `header` covers."""
        if sum(header.offsets.values()) >= sum(self._counted_offsets.values()):
            self._counted_offsets, self.rejected_count = header.offsets, header.rejected

    def advance_cutoff(self, cutoff_ms: int) -> None:
        return None

    def set_cleanup_policy(self, is_compacted: bool) -> str | None:
        return None

    def find_inconsistency(self) -> str | None:
        return None

    def create_header(self) -> CheckpointHeader:
        return CheckpointHeader(
            self.identity, self.number, dict(self.offsets), self.rejected_count, import_id=self.import_id
        )

    def create_checkpoint(self) -> Checkpoint:
        return Checkpoint(self.create_header(), self.sketch.to_bytes())

    def commit(self) -> None:
        return None

    def close(self) -> None:
        return None
