"""Opens a shard of window mode and its reader: with an index only if a second read of the topic cannot replace it."""

import logging
import time
from contextlib import ExitStack, closing
from pathlib import Path

from confluent_kafka.admin import AdminClient

from streamproc.checkpoint import StreamIdentity
from streamproc.config import Config
from streamproc.interfaces import Shard
from streamproc.kafka.topics import fetch_topic_settings
from streamproc.pipeline.consumers.events import EventReader
from streamproc.pipeline.consumers.window import PRODUCER_TIMESTAMPS_REASON, IndexedWindowReader, WindowReader
from streamproc.pipeline.modes.cutoffs import compute_cutoff_ms
from streamproc.pipeline.modes.indexed_window import IndexedWindowShard
from streamproc.pipeline.modes.restore import RestoredShard, load_shard
from streamproc.pipeline.modes.window import WindowShard

log = logging.getLogger(__name__)


def open_window_shard(
    config: Config,
    identity: StreamIdentity,
    restored: RestoredShard,
    stack: ExitStack,
    *,
    admin: AdminClient,
    index_directory: Path | None,
    rebuild_reason: str | None,
    cutoff_ms: int | None = None,
) -> tuple[Shard, EventReader, str]:
    """Return the shard that continues `restored`, its reader, and a description of where they start.

    Args:
        config: The stream's configuration.
        identity: The identity of the stream.
        restored: The shard's checkpoint.
        stack: Receives the resources to close.
        admin: The client for metadata requests.
        index_directory: The directory for an index, or None if the caller is not a worker and so cannot rebuild.
        rebuild_reason: If set, the checkpoint's sketch is not resumed.
        cutoff_ms: The first cutoff, unless the checkpoint's is later. The default follows from the current time.
    """
    header = restored.header
    window = header.span if header.lineage == identity else None
    if cutoff_ms is None:
        cutoff_ms = compute_cutoff_ms(config, time.time())
    if window and header.cutoff is not None:
        cutoff_ms = max(cutoff_ms, round(1000 * header.cutoff))
    if rebuild_reason:
        log.warning("Rebuilding shard %d from the window's start: %s", header.shard, rebuild_reason)
    was_indexed = window is not None and window.indexed
    shard: IndexedWindowShard | WindowShard
    reader: EventReader
    if (
        config.mode_traits.uses_event_time
        or config.mode_traits.is_keyed  # the limit on keys rejects a row only in its first read
        or rebuild_reason == PRODUCER_TIMESTAMPS_REASON
        or (was_indexed and index_directory is None)
        or fetch_topic_settings(admin, config.topics.events)["message.timestamp.type"].value
        != "LogAppendTime"
    ):
        shard = stack.enter_context(
            closing(IndexedWindowShard(config, identity, header.shard, index_directory))
        )
        shard.advance_cutoff(cutoff_ms)
        reader = stack.enter_context(closing(IndexedWindowReader(config, header.shard, window, cutoff_ms)))
    else:
        offsets = header.offsets if window and not was_indexed and not rebuild_reason else {}
        reader = stack.enter_context(closing(WindowReader(config, header.shard, offsets, window, cutoff_ms)))
        if reader.resumes_checkpoint:
            return WindowShard(config, restored, reader.request_cutoff), reader, "its checkpoint"
        shard = WindowShard(config, load_shard(config, identity, header.shard, None), reader.request_cutoff)
    shard.inherit_rejects(header)
    return shard, reader, "the window's start"
