"""Predicts the shard that will read an id's records, for rows that do not come from the events topic.

That needs the bytes of the id's Kafka key, and the producers' partitioner. The prediction is stored with the shards,
so a worker treats records that contradict it as misplaced, and never counts an id in two shards.
"""

import re
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamproc.batches import RecordBatch
from streamproc.config import Config
from streamproc.errors import UserError
from streamproc.kafka.scan import open_scan_consumer, scan_backward
from streamproc.pipeline.consumers.events import build_record_batch
from streamproc.pipeline.decoders.dispatch import create_decoder
from streamproc.pipeline.decoders.fields import convert_key_to_id
from streamproc.pipeline.modes.partitioners import KEY_HASHES
from streamproc.pipeline.modes.partitioning import (
    PartitionValidator,
    format_partitioner_name,
    split_partitioner_name,
)

SAMPLE_RECORDS_PER_PARTITION = 32
DEFAULT_PARTITIONER = "murmur2"  # that of `streamproc produce`
# The prefixes whose key can end in only one way: plain text, a JSON string, or a JSON object of one field.
_SIMPLE_PREFIX = re.compile(r'(\{"(?!schema")[^"]*": ?)?("?)')
_NEEDS_JSON_ESCAPE = r'[^ -~]|["\\]'
_REMEDY = "Set shards = 1, or write the rows to a new topic"


class KeyLayout(NamedTuple):
    """The key of an id is `prefix`, the id as text, and `suffix`.

    Attributes:
        hash_name: The producers' partitioner, as a key of `KEY_HASHES`.
        partitioners: The value for `CheckpointHeader.partitioners`.
    """

    prefix: str
    suffix: str
    hash_name: str
    partition_count: int
    partitioners: list[str]

    def assign_shards(self, ids: pa.Array, shard_count: int) -> np.ndarray:
        """Return the (n,) shard numbers of n integer or text `ids`. Raises `UserError` if a key is ambiguous."""
        texts = ids.cast(pa.string())
        if self.prefix and len(
            ambiguous := texts.filter(pc.match_substring_regex(texts, _NEEDS_JSON_ESCAPE))
        ):
            raise UserError(
                f"JSON can spell the id {ambiguous[0].as_py()[:60]!r} in several ways, so the partition of its key "
                f"is unknown. {_REMEDY}"
            )
        keys = pc.binary_join_element_wise(self.prefix, texts, self.suffix, "").cast(pa.binary())
        return KEY_HASHES[self.hash_name](keys.to_pylist()) % self.partition_count % shard_count


def find_key_layout(
    config: Config, partition_count: int, hash_name: str | None, saved_names: Sequence[str] = ()
) -> KeyLayout:
    """Return the layout of the keys in the events topic.

    Args:
        config: The stream's configuration.
        partition_count: The number of partitions of the events topic.
        hash_name: The partitioner that the user has named, if any.
        saved_names: The `partitioners` of an earlier state, which apply if the topic has no keyed record.

    Raises:
        UserError: The keys cannot be derived from the ids, or contradict `hash_name`.
    """
    topic, validator = config.topics.events, PartitionValidator(config, partition_count)
    with open_scan_consumer(config) as consumer:
        messages = [
            message
            for partition in range(partition_count)
            for message in islice(scan_backward(consumer, topic, partition), SAMPLE_RECORDS_PER_PARTITION)
            if message.key() and message.value()
        ]
    records = validator.filter_records(build_record_batch(messages)).records
    names = validator.partitioners or saved_names
    stored_prefix = split_partitioner_name(names[0])[1] if names else ""
    if validator.partitioners:
        affixes = _find_affixes(config, records)
    elif config.schema_registry or (config.records.format == "debezium" and not names):
        raise UserError(
            f"{topic} has no keyed record yet, so the partition of an id is unknown. Run this again when it has "
            "one, with a --start before it, or set shards = 1"
        )
    else:
        match = _SIMPLE_PREFIX.fullmatch(stored_prefix)
        affixes = match and (stored_prefix, match[2] + "}" * bool(match[1]))
    if affixes is None:
        raise UserError(
            f"the keys of {topic} are not an id as plain text or in JSON, so the partition of an id is unknown. "
            + _REMEDY
        )
    # Few records can match both partitioners, and those of an earlier state then decide.
    matching = [name.split()[0] for name in validator.partitioners or KEY_HASHES]
    if hash_name not in (None, *matching):
        raise UserError(f"the keys of {topic} were placed by {matching[0]}; leave --partitioner out")
    preferred = (hash_name, *(name.split()[0] for name in saved_names), DEFAULT_PARTITIONER, *matching)
    chosen = next(name for name in preferred if name is not None and name in matching)
    return KeyLayout(
        *affixes, chosen, partition_count, [format_partitioner_name(chosen, partition_count, stored_prefix)]
    )


def _find_affixes(config: Config, records: RecordBatch) -> tuple[str, str] | None:
    """Return the text before and after the id in all keys of `records`, or None if they have no such form."""
    affixes = set()
    for events, record_indices, _ in create_decoder(config).decode_batch(records).parts:
        for index, row_id in zip(
            record_indices, [] if events.ids is None else events.ids.to_pylist(), strict=False
        ):
            key = records.keys[index] or b""
            if row_id is not None and convert_key_to_id(key) == str(row_id):
                prefix, text, suffix = key.decode(errors="replace").rpartition(str(row_id))
                if text:
                    affixes.add((prefix, suffix))
    return affixes.pop() if len(affixes) == 1 else None
