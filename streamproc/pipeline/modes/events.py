"""Events mode: insertions, and deletions that carry their point, are added directly to the sketch.

Invalid data never raises here. Each row is accepted or rejected independently of the others, so the sketch does
not depend on how rows are grouped into frames or fetches. The one exception is a new key when the shard is at the
limit on the number of keys.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from sketches import KeyedSketch
from streamproc.batches import EventBatch, RecordBatch, Reject, deduplicate_rejects, take_column
from streamproc.config import Config
from streamproc.interfaces import Rows
from streamproc.pipeline.decoders.dispatch import create_decoder
from streamproc.pipeline.events.operations import SignedItems, derive_signed_items
from streamproc.pipeline.modes.base import BaseShard, convert_rows
from streamproc.pipeline.modes.restore import RestoredShard
from streamproc.snapshot import AnySketch


def apply_records(sketch: AnySketch, records: RecordBatch, config: Config, *, sign: int = 1) -> list[Reject]:
    """Apply `records` to `sketch`, or undo them if `sign` is -1.

    Returns:
        At most one reject for each record, in record order.

    Raises:
        KafkaUnavailableError: The Schema Registry is unreachable. The sketch is unchanged.
    """
    parts, rejects = create_decoder(config).decode_batch(records)
    for part in parts:
        rejects += part.build_rejects(_apply_events(sketch, part.events, config, sign))
    return deduplicate_rejects(rejects)


def apply_table(sketch: AnySketch, table: Rows, config: Config) -> list[Reject]:
    """Apply the events in `table` to `sketch`, and return the invalid rows in order."""
    row_errors = _apply_events(sketch, convert_rows(table, config), config, 1)
    return [Reject(*error) for error in sorted(row_errors.items())]


def _apply_events(sketch: AnySketch, events: EventBatch, config: Config, sign: int) -> dict[int, str]:
    inserts_only = "delete" not in config.mode_traits.allowed_operations
    items, row_errors = derive_signed_items(events, config.points, sketch.problems, inserts_only=inserts_only)
    update: Callable[..., None] = sketch.update
    if isinstance(sketch, KeyedSketch):
        items = _reject_invalid_keys(sketch, items, row_errors)
        update = partial(sketch.update, keys=items.partition_keys)
    if len(items.signs):
        update(items.X, items.signs * sign, items.ids, items.weights, items.groups, check_input=False)
    return row_errors


def _reject_invalid_keys(sketch: KeyedSketch, items: SignedItems, row_errors: dict[int, str]) -> SignedItems:
    """Add the events whose keys `sketch` cannot take to `row_errors`, and return the items of the others."""
    if not len(items.rows) or not (key_errors := sketch.find_key_errors(items.partition_keys)):
        return items
    for index, reason in key_errors.items():
        row_errors.setdefault(int(items.rows[index]), reason)
    # An update has two items, and is applied completely or not at all.
    valid = np.flatnonzero(~np.isin(items.rows, items.rows[list(key_errors)]))
    return SignedItems._make(take_column(column, valid) for column in items)


class EventShard(BaseShard):
    """The `Shard` of events mode. It resumes from `restored`, and takes ownership of its sketch."""

    def __init__(self, config: Config, restored: RestoredShard) -> None:
        header = restored.header
        super().__init__(config, header.lineage, header.shard)
        self._sketch = restored.sketch
        self.offsets, self.rejected_count = dict(header.offsets), header.rejected
        self.import_id = header.import_id
        self.saved_header = header if restored.is_stored else None

    @property
    def sketch(self) -> AnySketch:
        return self._sketch

    def _apply_records(self, records: RecordBatch) -> list[Reject]:
        return apply_records(self._sketch, records, self._config)

    def _apply_rows(self, table: Rows) -> list[Reject]:
        return apply_table(self._sketch, table, self._config)
