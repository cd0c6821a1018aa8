"""The worker's agents without a broker, reading Arrow tables."""

from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from streamproc.batches import EventBatch
from streamproc.config import Config
from streamproc.errors import UserError
from streamproc.interfaces import LEADER_SHARD, RowBatch, ShardAssigned
from streamproc.monitoring.monitor import Monitor
from streamproc.pipeline.app import Processor
from streamproc.pipeline.modes.embedded import open_embedded_shard
from streamproc.pipeline.persistence.directory_store import DirectoryStore
from streamproc.pipeline.queries.agent import QueryAgent
from streamproc.pipeline.sinks.callbacks import CallbackSink
from streamproc.pipeline.sketch_agent import SketchAgent
from streamproc.protocol import Clustering


@dataclass(frozen=True)
class Ask:
    """An item of `tables` that requests a clustering of exactly the rows before it."""


def run_embedded(
    config: Config,
    tables: Iterable[pa.Table | EventBatch | Ask],
    *,
    on_clustering: Callable[[Clustering], object] | None = None,
    on_reject: Callable[[int, str], object] | None = None,
    store: Path | None = None,
    scheduled: bool = False,
    monitor: Monitor | None = None,
) -> Clustering | dict[str, Clustering]:
    """Sketch every table, and return the clustering of the points that are live at the end.

    With `key_by`, the result is a dict with the clustering of each live key, and `on_clustering` receives those of
    the keys that changed. A window ends at the latest value of the `timestamp` field so far.

    `on_clustering` and `on_reject` run on other threads. An exception from either, or from `tables`, reaches
    the caller unchanged.

    Args:
        config: The stream's configuration.
        tables: The events, and an `Ask` wherever a clustering is required.
        on_clustering: Receives a clustering for each `Ask`, before the next item is read, and the final one.
        on_reject: Receives the row number, counted from 0 across all tables, and the reason for each bad row.
        store: A directory for checkpoints and, in table mode, the index. A later run must be given the same
            rows from the start, and may have more. It skips the stored rows and any `Ask` among them.
        scheduled: Whether `on_clustering` also receives a clustering at the configured interval.
        monitor: Receives progress reports, and each clustering with its coreset.

    Raises:
        ConfigError: The stream has a window but no `timestamp` field, or `store` was written with other
            settings or is given in window mode.
        UserError: `tables` has fewer rows than `store` covers.
    """
    checkpoint_store = None if store is None else DirectoryStore(store)
    shard = open_embedded_shard(config, store, checkpoint_store)
    stored_row_count = rows_to_skip = shard.offsets.get(0, 0)
    sink = CallbackSink(on_clustering, on_reject)
    sketch_agent = SketchAgent(
        config, sink, checkpoint_store, shard_count=1, scheduled=scheduled, monitor=monitor
    )
    query_agent = QueryAgent(config, sink, monitor)
    with closing(shard), Processor(config.name, sketch_agent, query_agent) as processor:
        publish = processor.publish_keyed_clusterings if config.key_by else processor.publish_clustering
        if monitor is not None:
            monitor.record_assignment(LEADER_SHARD, shard.offsets)
        processor.put(ShardAssigned(shard))
        for item in tables:
            if isinstance(item, Ask):
                if not rows_to_skip:
                    publish()
            elif len(item) <= rows_to_skip:
                rows_to_skip -= len(item)
            else:
                new_rows = slice(rows_to_skip, None)
                rows = item.take(new_rows) if isinstance(item, EventBatch) else item[new_rows]
                processor.put(RowBatch(LEADER_SHARD, rows))
                rows_to_skip = 0
        if rows_to_skip:
            raise UserError(
                f"the checkpoint in {store} covers {stored_row_count:,} rows, but the input has "
                f"{stored_row_count - rows_to_skip:,}; give the same input again, or use another directory"
            )
        processor.save_checkpoints()
        return publish()
