"""A table's shard whose rows come from a snapshot or a backup instead of the events topic."""

import msgspec
import numpy as np
import pyarrow as pa

from sketches.ids import decode_ids
from sketches.table.keys import compute_keys
from sketches.table.store import KEY_WORDS
from sketches.table.stream_store import RecordBlock
from streamproc.checkpoint import CheckpointHeader, StreamIdentity
from streamproc.config import Config
from streamproc.errors import UserError
from streamproc.pipeline.modes import index_blocks
from streamproc.pipeline.modes.table import TableShard, _CommitMetadata, _ExportedMetadata


class TransferShard(TableShard):
    """A temporary `TableShard` whose position is set by `adopt_position`, and not by `load_index`."""

    def __init__(self, config: Config, identity: StreamIdentity, number: int, partition_count: int) -> None:
        super().__init__(config, identity, number, None, partition_count)

    def adopt_position(self, header: CheckpointHeader, caught_up_at: float) -> None:
        """Declare that the rows are the table as of `header`, and were current at the Unix time `caught_up_at`."""
        self.offsets, self.start_offsets = header.offsets, header.start_offsets
        self._counted_offsets, self.rejected_count = header.offsets, header.rejected
        self.import_id, self.caught_up_at = header.import_id, caught_up_at
        self._is_uncompactable = header.uncompactable
        self.validator.reset_layout(header.partitioners, header.key_schema)

    def decode_block(self, data: bytes, metadata: bytes) -> tuple[RecordBlock, pa.Array]:
        """Parse a block of live records, and convert them to this shard's secret.

        Args:
            data: The result of `export_changes` in any shard with the same record settings.
            metadata: The result of `export_metadata` in that shard.

        Returns:
            The records and their ids. A null id marks an unexpired deletion, which any shard can hold.

        Raises:
            UserError: The index has only hashes of a text id that is needed.
        """
        table = self._table
        records, partition_keys = index_blocks.decode_block(data, table.record_width)
        records, is_integer = records.copy(), records[:, 1] == 0
        decoded = decode_ids(records[:, 0], records[:, KEY_WORDS:], table.settings, is_integer)
        if is_integer.all():
            return RecordBlock(records, partition_keys), pa.array(decoded)
        if not table.settings.store_ids:
            raise UserError("the table has text ids, and without store_ids its index has only their hashes")
        values = [None] * len(records) if decoded is None else decoded
        ids = pa.array([None if value is None else str(value) for value in values], pa.string())
        if ids.null_count and msgspec.json.decode(metadata, type=_ExportedMetadata).secret != table.secret:
            raise UserError("text ids were deleted within the window, and the index has only their hashes")
        secret = np.frombuffer(table.secret, np.uint64).copy()
        records[np.asarray(ids.is_valid()), :KEY_WORDS] = compute_keys(ids.drop_null(), secret)
        return RecordBlock(records, partition_keys), ids

    def load_rows(self, block: RecordBlock, rows: np.ndarray) -> None:
        """Add the records at the indices `rows` of a `block` that a shard with the same secret has decoded."""
        keys = block.partition_keys
        self._table.load_block(RecordBlock(block.records[rows], None if keys is None else keys.take(rows)))

    def _restore_metadata(self, metadata: _CommitMetadata) -> None:
        self._change_log_state = metadata.change_log
