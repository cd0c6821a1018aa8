"""The merged sketch of a stream, and the files that it can be written to.

The events after the checkpoints are read here, so an export needs no worker and affects none.
"""

import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from confluent_kafka.admin import AdminClient

from sketches import KeyedSketch
from sketches.atomic_file import open_atomic_file
from sketches.ids import list_ids
from streamproc.checkpoint import StreamIdentity, find_lagging_partition
from streamproc.config import Config
from streamproc.errors import KafkaUnavailableError, UserError
from streamproc.files.labels import escape_formulas
from streamproc.kafka import topics
from streamproc.kafka.connection import REQUEST_TIMEOUT_SECONDS, translate_kafka_errors
from streamproc.kafka.retry import poll_until
from streamproc.kafka.scan import fetch_committed_end_offsets, fetch_end_offsets
from streamproc.pipeline.modes.cutoffs import compute_cutoff_ms
from streamproc.pipeline.modes.partitioning import find_partitioner_conflict
from streamproc.pipeline.modes.restore import RestoredShard, create_empty_sketch, load_shard
from streamproc.pipeline.persistence.topic_store import TopicStore
from streamproc.pipeline.shard_factory import catch_up_shard
from streamproc.snapshot import AnySketch


class MergedShards(NamedTuple):
    """The sum of a stream's shards."""

    sketch: AnySketch
    offsets: dict[int, int]  # the next offset to read, by partition
    rejected_count: int
    window_start_offsets: dict[int, int]  # empty unless the window has no index
    incomplete_until: float  # the latest `WindowState.short_until`
    cutoffs: list[float]  # the shards' distinct cutoffs as Unix times, ascending; empty without a window
    import_id: str | None  # see `CheckpointHeader`


def load_shards(config: Config, identity: StreamIdentity, shard_count: int) -> Iterator[RestoredShard]:
    """Yield each shard's latest checkpoint, one at a time so that memory does not grow with `shard_count`."""
    store, identity = TopicStore(config), msgspec.structs.replace(identity, shards=shard_count)
    return (load_shard(config, identity, number, store) for number in range(shard_count))


def merge_shards(config: Config, shards: Iterable[RestoredShard]) -> MergedShards:
    """Return the sum of `shards`. Raises `UserError` if their keys were partitioned inconsistently."""
    sketch: Any = create_empty_sketch(config)  # the shards' sketches have the same class
    headers = []
    for shard in shards:
        sketch += shard.sketch
        headers.append(shard.header)
    if conflict := find_partitioner_conflict(headers):
        raise UserError(conflict)
    windows = [header.span for header in headers if header.span]
    return MergedShards(
        sketch,
        dict(sorted(item for header in headers for item in header.offsets.items())),
        sum(header.rejected for header in headers),
        dict(sorted(item for window in windows if not window.indexed for item in window.tails.items())),
        max((window.short_until for window in windows), default=0.0),
        sorted({header.cutoff for header in headers if header.cutoff is not None}),
        next((header.import_id for header in headers if header.import_id), None),
    )


def build_merged_sketch(config: Config, *, catch_up: bool = True, timeout: float = 120) -> MergedShards:
    """Return the sum of the stream's shards.

    Args:
        config: The stream's configuration.
        catch_up: Whether to apply every event that was written after the checkpoints and before this call.
        timeout: The seconds to wait for transactions that are open at the call.

    Raises:
        UserError: A checkpoint is unusable, necessary events were deleted, or Kafka failed.
    """
    with translate_kafka_errors(config):
        admin, cluster = topics.connect_to_cluster(config)
        topics.require_complete_state(config, cluster)
        state_topic = config.topics.state
        shard_count = topics.get_partition_count(cluster, state_topic)
        partition_count = topics.get_partition_count(cluster, config.topics.events)
        state_topic_id = topics.fetch_topic_id(admin, state_topic)
        identity = topics.fetch_stream_identity(config, admin, cluster)
        guard = topics.TopicGuard(config, identity)
        shards: Iterable[RestoredShard] = load_shards(config, identity, shard_count)
        if catch_up:
            end_offsets = wait_for_transactions(admin, config.topics.events, partition_count, timeout)
            cutoff_ms = None
            if config.window_seconds:
                shards = list(shards)  # expiry cannot be undone, so the cutoff must follow every checkpoint's
                saved_cutoffs = (round(1000 * shard.header.cutoff) for shard in shards if shard.header.cutoff)
                cutoff_ms = max([compute_cutoff_ms(config, time.time()), *saved_cutoffs])
            shards = (_catch_up_shard(config, shard, admin, end_offsets, cutoff_ms) for shard in shards)
        merged = merge_shards(config, shards)
        guard.check_topics()
        if topics.fetch_topic_id(admin, state_topic) != state_topic_id:
            raise UserError(f"{state_topic} changed during the export; run it again")
        return merged


def wait_for_transactions(
    admin: AdminClient, topic: str, partition_count: int, timeout: float
) -> dict[int, int]:
    """Return the current end offsets, once no open transaction precedes them."""
    end_offsets = fetch_end_offsets(
        admin, topic, range(partition_count), REQUEST_TIMEOUT_SECONDS, committed=False
    )
    stable_offsets: dict[int, int] = {}

    def is_stable() -> bool:
        stable_offsets.update(fetch_committed_end_offsets(admin, topic, REQUEST_TIMEOUT_SECONDS))
        return find_lagging_partition(stable_offsets, end_offsets) is None

    poll_until(is_stable, timeout)
    if (partition := find_lagging_partition(stable_offsets, end_offsets)) is not None:
        raise UserError(
            f"a producer's transaction is still open at offset {stable_offsets[partition]} of {topic}, "
            f"partition {partition}. Let the producer end it, or allow a longer --timeout"
        )
    return end_offsets


def _catch_up_shard(
    config: Config,
    shard: RestoredShard,
    admin: AdminClient,
    end_offsets: dict[int, int],
    cutoff_ms: int | None,
) -> RestoredShard:
    try:
        return catch_up_shard(config, shard, admin, end_offsets, cutoff_ms)
    except KafkaUnavailableError:
        raise
    except UserError as error:
        raise UserError(f"{error}. Pass --checkpoints-only to export what the checkpoints hold") from None


def write_export(
    sketch: AnySketch,
    path: Path,
    columns: Sequence[str] | None,
    key_by: str | None = None,
    *,
    with_ids: bool = False,
) -> str:
    """Atomically write the coreset to a .csv or .parquet `path`, or the sketch to any other.

    The coresets of a `KeyedSketch` share one table, whose first column is named after the field `key_by`.
    `with_ids` adds a column of ids before the coordinates.

    Returns:
        A description of what was written.

    Raises:
        UserError: The file cannot be written.
    """
    suffix = path.suffix.lower()
    try:
        if suffix not in (".csv", ".parquet"):
            sketch.save(path)
            return (
                f"the sketches of {len(sketch):,} keys" if isinstance(sketch, KeyedSketch) else "the sketch"
            )
        columns = columns or [f"x{i + 1}" for i in range(sketch.dim)]
        table = _build_coreset_table(
            sketch, columns, key_by, with_ids=with_ids, escapes_text=suffix == ".csv"
        )
        with open_atomic_file(path) as file:
            if suffix == ".csv":
                names = escape_formulas(pa.chunked_array([table.column_names])).to_pylist()
                pyarrow.csv.write_csv(table.rename_columns(names), file)
            else:
                pyarrow.parquet.write_table(table, file)
        return f"a coreset of {len(table):,} rows, with weights in {table.column_names[-1]!r},"
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from None


def _build_coreset_table(
    sketch: AnySketch, columns: Sequence[str], key_by: str | None, *, with_ids: bool, escapes_text: bool
) -> pa.Table:
    arrays, names, ids = [], list(columns), []
    if isinstance(sketch, KeyedSketch):
        keys = sketch.keys()
        point_blocks, weight_blocks = [np.empty((0, sketch.dim))], [np.empty(0)]
        for coreset in map(sketch.coreset, keys):
            point_blocks.append(coreset.points)
            weight_blocks.append(coreset.weights)
            ids += list_ids(coreset.ids, len(coreset)) if with_ids else []
        points, weights = np.concatenate(point_blocks), np.concatenate(weight_blocks)
        key_indices = np.arange(len(keys)).repeat(np.array(list(map(len, weight_blocks[1:])), np.int64))
        key_column = pa.chunked_array([keys], pa.string())
        key_column = escape_formulas(key_column) if escapes_text else key_column
        arrays.append(key_column.cast(pa.large_string()).take(key_indices))
        names.insert(0, _choose_column_name(key_by or "key", names))
    else:
        coreset = sketch.coreset()
        points, weights = coreset.points, coreset.weights
        ids = list_ids(coreset.ids, len(coreset)) if with_ids else []
    if with_ids:
        names.insert(len(arrays), _choose_column_name("id", names))
        arrays.append(_build_id_column(ids, escapes_text))
    names.append(_choose_column_name("weight", names))
    return pa.table([*arrays, *np.ascontiguousarray(points.T), weights], names=names)


def _build_id_column(ids: list[int | str | None], escapes_text: bool) -> pa.Array | pa.ChunkedArray:
    if str not in map(type, ids):
        return pa.array(ids, pa.int64())
    texts = pa.chunked_array([[None if id_ is None else str(id_) for id_ in ids]], pa.string())
    return escape_formulas(texts) if escapes_text else texts


def _choose_column_name(name: str, used_names: Sequence[str]) -> str:
    folded_names = {used_name.casefold() for used_name in used_names}
    while name.casefold() in folded_names:
        name = f"coreset_{name}"
    return name
