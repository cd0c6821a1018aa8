"""The Protocols between the stages of the pipeline, and the messages that the sketch agent receives.

A mode consists of a `ShardReader`, which runs on the source thread, and a `Shard`, which runs on the agent
thread. They communicate only through messages.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import pyarrow as pa

from streamproc.batches import EventBatch, RecordBatch
from streamproc.checkpoint import Checkpoint, CheckpointHeader, StreamIdentity, WindowState
from streamproc.protocol import Answer, Clustering, Query, Refusal, Rejected
from streamproc.snapshot import KeyedSnapshot, ShardView, SketchSnapshot

LEADER_SHARD = 0  # its owner publishes the clusterings and answers the queries

type Rows = pa.Table | EventBatch  # events from a source other than Kafka


class ShardRebuildError(Exception):
    """A reader cannot continue its shard, but a replay of the topic can rebuild it."""


class Shard(ShardView, Protocol):
    """The mutable state of one shard. It is not thread-safe: only the agent thread may use it."""

    identity: StreamIdentity
    rejected_count: int
    saved_header: CheckpointHeader | None  # of the last checkpoint that is known to be stored
    follows_clock: bool  # False if the shard's cutoff follows the latest timestamp of its rows instead

    def apply_batch(self, batch: ShardBatch) -> list[Rejected]:
        """Apply `batch`, advance to its offsets, and return the rejects that were not reported before."""

    def apply_rows(self, table: Rows) -> list[Rejected]:
        """Apply the next rows of a single partition whose offsets are row numbers, and return the rejects."""

    def advance_cutoff(self, cutoff_ms: int) -> None:
        """Expire the records up to the Unix time `cutoff_ms`, now or in later batches. It never moves back."""

    def set_cleanup_policy(self, is_compacted: bool) -> str | None:
        """Adopt the events topic's cleanup policy, or return the reason why the shard must be rebuilt."""

    def find_inconsistency(self) -> str | None:
        """Return the reason why the current state must not be published or checkpointed, if there is one."""

    def create_checkpoint(self) -> Checkpoint:
        """Return a checkpoint of the current state."""

    def commit(self) -> None:
        """Make durable the state that the shard keeps outside its checkpoints, if it has any."""

    def close(self) -> None:
        """Release the shard's resources and discard changes made since the last `commit`. Idempotent."""


class ShardReader(Protocol):
    """Reads the partitions of one shard. It never holds a reference to the shard."""

    offsets: dict[int, int]  # the next offset to read, by partition

    @property
    def maintenance_interval(self) -> float:
        """The maximum number of seconds between calls to `observe_end_offsets`."""

    def read_batch(self, timeout: float) -> ShardBatch | None:
        """Read for about `timeout` seconds. Return None if nothing has changed.

        Raises:
            ShardRebuildError: The shard must be rebuilt from the topic.
        """

    def observe_end_offsets(
        self, end_offsets: dict[int, int], sampled_at: float, timeout: float
    ) -> CleanupPolicyChanged | None:
        """Check the topic for changes, and return a message if the shard must be told of one.

        Args:
            end_offsets: The end offset of every partition of the topic.
            sampled_at: The Unix time at which `end_offsets` was requested.
            timeout: The timeout in seconds of each request to Kafka.

        Raises:
            ShardRebuildError: The shard must be rebuilt from the topic.
        """

    def close(self) -> None:
        """Close the reader's consumers."""


class PeerSource(Protocol):
    """The leader's source of the checkpoints that other workers write."""

    def poll_checkpoints(self, shard_numbers: set[int]) -> dict[int, ShardView] | None:
        """Follow `shard_numbers`. Return all known shards if any has changed since the last call."""

    def close(self) -> None:
        """Stop following the checkpoints."""


class ShardProvider(Protocol):
    """Gives the source access to stored state, which later stages of the pipeline implement."""

    def acquire_shard(self, number: int, rebuild_reason: str | None) -> tuple[ShardAssigned, ShardReader]:
        """Open shard `number` and its reader. With a `rebuild_reason`, the stored state is not resumed."""

    def open_peer_source(self) -> PeerSource:
        """Start to follow the checkpoints of other workers."""

    def must_reopen_shards(self) -> bool:
        """Return whether the open shards need a changelog that they do not keep."""

    def delete_abandoned_state(self) -> None:
        """Delete local state that no worker uses. Call it only while Kafka is reachable."""


class CheckpointStore(Protocol):
    """Durable storage for the checkpoints of all shards."""

    location: str  # names the store in error messages

    def save(self, checkpoint: Checkpoint) -> None:
        """Store `checkpoint`, and return only when it is durable."""

    def load_newest[T](self, shard: int, parse: Callable[[Checkpoint], T]) -> T | None:
        """Return `parse` of the newest valid checkpoint of `shard`, or None if it never had one.

        If `parse` raises `CorruptCheckpointError`, the previous checkpoint is tried.

        Raises:
            UserError: All checkpoints of the shard are corrupt.
        """

    def describe_reset(self, header: CheckpointHeader | None) -> str:
        """Advise how to start without the checkpoint of `header`, which is None if it is unreadable.

        The advice is destructive only after a check that the stored state can be rebuilt.
        """


class ResultSink(Protocol):
    """The destination of clusterings, answers and rejects."""

    def write_rejects(self, records: list[Rejected]) -> None:
        """Send `records` without waiting for delivery."""

    def write_refusal(self, refusal: Refusal) -> None:
        """Send `refusal` without waiting for delivery."""

    def write_answer(self, answer: Answer) -> None:
        """Send the answer to a query."""

    def flush(self) -> None:
        """Return when all rejects written so far are durable."""

    def verify_source(self) -> None:
        """Raise `UserError` unless all records read so far came from the topic that the shards describe."""

    def acquire_leadership(self) -> Clustering | None:
        """Fence all other publishers, and return the last clustering that any of them published."""

    def publish_clustering(self, clustering: Clustering) -> None:
        """Append `clustering` to the sequence.

        Raises:
            KafkaUnavailableError: Another publisher has fenced this one, or the outcome is unknown.
        """


class UnreadableBatch(NamedTuple):
    """A Kafka record batch that the client cannot decompress, or whose checksum is wrong."""

    partition: int
    offsets: range
    reason: str


class Expiry(NamedTuple):
    """The records that leave a window, and the window's start after they have left."""

    records: RecordBatch
    window: WindowState
    cutoff_ms: int | None = None  # set if exactly the records up to this Unix time have now left


class ReadPosition(NamedTuple):
    """The position of a table's reader relative to the end of a topic that may be compacted."""

    caught_up_at: float  # the latest Unix time at which the topic ended at or below the reader's offsets
    has_compaction_gap: bool  # compaction may have removed records whose successors are not read yet
    reached_at: float = 0.0  # like `caught_up_at`, but 0 until this reader has reached the topic's end


@dataclass(frozen=True)
class ShardBatch:
    """Zero or more records that advance the partitions of `shard` to `offsets`."""

    shard: int
    records: RecordBatch
    offsets: dict[int, int]
    unreadable: Sequence[UnreadableBatch] = ()
    expiry: Expiry | None = None
    position: ReadPosition | None = None


@dataclass(frozen=True)
class RowBatch:
    """Rows for `shard` from a source other than Kafka."""

    shard: int
    table: Rows


@dataclass(frozen=True)
class ShardAssigned:
    """Transfers `shard` to the agent. Nothing is published until the shard has reached `backlog`."""

    shard: Shard
    backlog: dict[int, int] = field(default_factory=dict)  # the end offsets of the shard's partitions
    end_offsets: dict[int, int] = field(default_factory=dict)  # the end offsets of all partitions


@dataclass(frozen=True)
class ShardRevoked:
    """Tells the agent to checkpoint and close `shard`."""

    shard: int
    lost: bool = False  # another worker may own the shard already, so no checkpoint is written
    done: Future[None] = field(default_factory=Future, compare=False)


@dataclass(frozen=True)
class CleanupPolicyChanged:
    """Reports a new cleanup policy of the events topic. `done` receives a reason to rebuild, or None."""

    shard: int
    is_compacted: bool
    done: Future[str | None] = field(default_factory=Future, compare=False)


@dataclass(frozen=True)
class PeersUpdated:
    """The newest checkpoints of other workers' shards, by shard number. They are never modified."""

    shards: dict[int, ShardView]


@dataclass(frozen=True)
class QueriesReceived:
    """Valid queries from the queries topic."""

    queries: list[Query]


@dataclass(frozen=True)
class PublishRequest:
    """Requests the next clustering of the sequence, covering exactly the preceding messages."""

    done: Future[Clustering | None] = field(default_factory=Future)


@dataclass(frozen=True)
class SnapshotRequest:
    """Requests a snapshot that covers exactly the preceding messages."""

    done: Future[SketchSnapshot | KeyedSnapshot] = field(default_factory=Future)


@dataclass(frozen=True)
class SaveRequest:
    """Requests a checkpoint of every shard that has changed."""

    done: Future[None] = field(default_factory=Future)


@dataclass(frozen=True)
class Tick:
    """A timer event, on which the agent starts the checkpoints and jobs that are due."""


type AgentMessage = (
    ShardBatch
    | RowBatch
    | ShardAssigned
    | ShardRevoked
    | CleanupPolicyChanged
    | PeersUpdated
    | QueriesReceived
    | PublishRequest
    | SnapshotRequest
    | SaveRequest
    | Tick
)
