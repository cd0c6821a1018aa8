"""Moves a table's rows to new shards when its events topic cannot rebuild them.

The rows travel as a backup. `reshard` stores that in its staging topic before it deletes the changelog, as records
with the keys 0, 1, 2... and a last record with the key "end".
"""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import BinaryIO

from confluent_kafka.admin import AdminClient, ClusterMetadata
from msgspec.structs import replace

from streamproc.admin.backup import write_backup
from streamproc.admin.backup_format import BackupReader
from streamproc.admin.replay_checks import find_replay_risk
from streamproc.admin.restore import create_shard_headers, require_same_settings
from streamproc.admin.table_transfer import load_table_shards
from streamproc.checkpoint import StreamIdentity
from streamproc.config import Config
from streamproc.errors import UserError
from streamproc.kafka.producer import RecordProducer
from streamproc.kafka.scan import fetch_watermarks, open_scan_consumer, scan_forward
from streamproc.kafka.topics import get_staging_config
from streamproc.pipeline.modes.table_transfer import TransferShard
from streamproc.pipeline.persistence.chunks import CHUNK_BYTES

TRANSACTION_TIMEOUT_SECONDS = 120.0  # for the producers' open transactions
QUEUE_KBYTES = 32 << 10
_END_KEY = b"end"


class StagedTable:
    """The rows of a table during a reshard, in a temporary file that `stack` closes."""

    def __init__(self, config: Config, stack: ExitStack) -> None:
        self._config, self._stack = config, stack
        self._topic = get_staging_config(config).topics.state
        self._file: BinaryIO = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._needs_staging = False

    def prepare_shards(
        self, admin: AdminClient, cluster: ClusterMetadata, identity: StreamIdentity
    ) -> Iterator[TransferShard] | None:
        """Return the shards of the stream `identity`, or None if the workers can replay the events topic.

        Raises:
            UserError: Neither is possible. Nothing has been changed.
        """
        config = self._config
        if self._topic in cluster.topics and self._read_staging_topic():
            return self._load_shards(identity)
        state_topic, has_changelog = (
            cluster.topics.get(config.topics.state),
            config.topics.changelog in cluster.topics,
        )
        old_shard_count = len(state_topic.partitions) if state_topic else 0
        if (risk := find_replay_risk(config, admin, old_shard_count, has_changelog=has_changelog)) is None:
            return None
        if not has_changelog:
            raise UserError(risk)
        self._file.truncate(self._file.seek(0))
        write_backup(config, admin, cluster, self._file, TRANSACTION_TIMEOUT_SECONDS)
        self._needs_staging = True
        try:
            return self._load_shards(identity)
        except UserError as error:
            raise UserError(f"{risk}. The changelog cannot replace that read, because {error}") from None

    def _read_staging_topic(self) -> bool:
        """Fill the file from the staging topic, and return whether an earlier run had completed that."""
        with open_scan_consumer(self._config) as consumer:
            for record in scan_forward(consumer, self._topic, 0, *fetch_watermarks(consumer, self._topic, 0)):
                if record.key() == _END_KEY:
                    return True
                if record.key() == b"0":  # any earlier records are from an interrupted run
                    self._file.truncate(self._file.seek(0))
                self._file.write(record.value() or b"")
        return False

    def write_staging_topic(self) -> None:
        """Write the rows to the staging topic, if `prepare_shards` has read them from the changelog."""
        if not self._needs_staging:
            return
        producer = RecordProducer(self._config, {"queue.buffering.max.kbytes": QUEUE_KBYTES})
        self._file.seek(0)
        chunks = iter(partial(self._file.read, CHUNK_BYTES), b"")
        producer.write_records(self._topic, 0, ((b"%d" % index, chunk) for index, chunk in enumerate(chunks)))
        producer.write_records(self._topic, 0, [(_END_KEY, b"")])

    def _load_shards(self, identity: StreamIdentity) -> Iterator[TransferShard]:
        config, backup = replace(self._config, shards=identity.shards), BackupReader(self._file, self._topic)
        manifest = backup.manifest
        require_same_settings(config, backup)
        if manifest.identity.topic_id != identity.topic_id:
            raise UserError(
                f"{config.topics.events} has been deleted and created again during the reshard. Delete "
                f"{self._topic} only if you have a backup, and then run `streamproc restore --replace`"
            )
        headers = create_shard_headers(manifest, identity, manifest.offsets, is_same_log=True)
        return load_table_shards(
            config, backup, headers, manifest.partition_count, manifest.created_at, self._stack
        )
