"""Chooses a stream's settings from a topic's sample, and checks them with the worker's own decoder."""

import io
import math
import re
from collections import Counter
from dataclasses import dataclass, replace

import msgspec
import pyarrow as pa

from streamproc.batches import NO_TIMESTAMP, deduplicate_rejects
from streamproc.column_names import ColumnIndex, format_names
from streamproc.config import MODE_TRAITS, Config
from streamproc.discovery.identity import RecordIdentity, find_state_field, infer_identity
from streamproc.discovery.rows import SampledRow, SampledRows, extract_rows
from streamproc.discovery.sampling import TopicSample
from streamproc.errors import UserError
from streamproc.files.configuration import SettingsDocument
from streamproc.files.format_detection import open_source
from streamproc.files.inference import (
    InferredSettings,
    SettingOverrides,
    collect_statistics,
    derive_settings_without_sample,
    find_first_geographic_pair,
    infer_settings,
)
from streamproc.files.source import ReadOptions
from streamproc.kafka.topics import validate_events_topic
from streamproc.pipeline.decoders.dispatch import create_decoder
from streamproc.pipeline.events.operations import (
    create_row_validator,
    derive_signed_items,
    derive_table_changes,
)
from streamproc.pipeline.events.timestamps import parse_timestamps

RECORDS_PER_SECOND_PER_SHARD = 20_000  # well below a worker's rate in any mode, so that it can catch up

_EVENT_TIME_NAME = re.compile(
    r"(.+\.)?(ts|time|timestamp|event_?(time|timestamp|ts)|occurred_?at)", re.IGNORECASE
)


@dataclass(frozen=True)
class DiscoveredTopic:
    """What a sample implies. `settings` holds those outside `[points]`, shaped like the TOML file."""

    sample: TopicSample
    inferred: InferredSettings
    overrides: SettingOverrides
    settings: SettingsDocument
    has_ids: bool
    notes: list[str]

    def verify_config(self, config: Config) -> list[str]:
        """Decode the sample as a worker would, and return a note if any record is rejected.

        Raises:
            UserError: A worker would refuse the topic, or reject most of the sample.
        """
        validate_events_topic(config, self.sample.settings)
        records, traits, validate = (
            self.sample.records,
            config.mode_traits,
            create_row_validator(config.points),
        )
        parts, rejects = create_decoder(config).decode_batch(records)
        for part in parts:
            if traits.requires_ids:
                _, errors = derive_table_changes(part.events, config.points, validate, config.records.id)
            else:
                _, errors = derive_signed_items(
                    part.events, config.points, validate, inserts_only=traits.has_expiry
                )
            rejects += part.build_rejects(errors)
        if not (rejects := deduplicate_rejects(rejects)):
            return []
        reason = Counter(reject.reason for reject in rejects).most_common(1)[0][0]
        summary = f"worker would reject {len(rejects):,} of the {len(records):,} sampled records: {reason}"
        if len(rejects) > 0.9 * len(records):
            raise UserError(f"a {summary}")
        return [f"A {summary}"]


def infer_topic_settings(
    sample: TopicSample, config: Config, options: ReadOptions, overrides: SettingOverrides, dim: int | None
) -> DiscoveredTopic:
    """Choose each setting that the user's `options`, `overrides` and `dim` leave open.

    `config` supplies only the topic's name and the settings that deserialise its records.

    Raises:
        UserError: The sample is unreadable, lacks a named field or has no coordinates.
    """
    notes = [
        f"Sampled {len(sample.records):,} records from {sample.partition_count:,} partitions of {sample.topic}"
    ]
    settings: SettingsDocument = {"accept_missing_history": sample.is_truncated}
    if not len(sample.records) and (dim or options.columns):
        overrides = replace(overrides, mode=overrides.mode or ("table" if sample.is_compacted else None))
        inferred = derive_settings_without_sample(dim, options, overrides)
        return DiscoveredTopic(
            sample, inferred, overrides, settings | {"records": {"id": options.id or "id"}}, True, notes
        )

    sampled = extract_rows(sample.records, config)
    rows = sampled.rows
    fields = ColumnIndex(list(dict.fromkeys(path for row in rows for path in row.fields)), sample.topic)
    for path in options.extra_fields:
        fields.require_column(path)
    id_field = options.id and fields.names[fields.require_column(options.id)]
    identity = infer_identity(
        rows, id_field, sample.is_compacted or sampled.has_tombstones or sampled.is_debezium
    )
    if overrides.window and not overrides.timestamp and (timestamp := _find_timestamp_field(rows, fields)):
        notes.append(f"The event time is {format_names([timestamp])}; --timestamp names another field")
        overrides = replace(overrides, timestamp=timestamp)
    if not overrides.mode and (cause := _find_table_evidence(sample, sampled, identity, overrides)):
        notes.append(f"Table mode: {cause}, so each id has one point, its latest; --mode chooses another")
        overrides = replace(overrides, mode="table")
    columns = options.columns or (None if dim not in (None, 2) else _find_location_fields(fields, notes))
    options = replace(options, id=identity.field, columns=columns, timestamp=overrides.timestamp)
    inferred, overrides = _infer_point_settings(sample.topic, rows, options, overrides, notes)
    if dim not in (None, inferred.dim):
        raise UserError(f"--dim is {dim}, but {sample.topic} has {inferred.dim} coordinates; leave --dim out")

    records = {"id": identity.field or "id", "format": "debezium" if sampled.is_debezium else "events"}
    shard_count = math.ceil(sample.records_per_second / RECORDS_PER_SECOND_PER_SHARD)
    if MODE_TRAITS[inferred.mode].requires_ids:
        records["id_from"] = identity.id_from or "either"
        notes += _describe_table(rows, identity, overrides)
        shard_count = 1 if identity.spans_partitions else shard_count
    if sample.is_truncated:
        notes.append(
            "Retention has deleted the topic's oldest records, so the stream starts with those that remain"
        )
    settings |= {"records": records, "shards": max(1, min(shard_count, sample.partition_count))}
    return DiscoveredTopic(sample, inferred, overrides, settings, identity.id_from is not None, notes)


def _find_table_evidence(
    sample: TopicSample, sampled: SampledRows, identity: RecordIdentity, overrides: SettingOverrides
) -> str | None:
    if sampled.is_debezium:
        return "the records are Debezium's"
    if sample.is_compacted or sampled.has_tombstones:
        return "the topic is compacted" if sample.is_compacted else "the topic has tombstones"
    operations = {str(row.fields.get("op")).lower() for row in sampled.rows}
    if "upsert" in operations:
        return "the topic has upserts"
    if identity.id_from is None or operations & {"insert", "delete", "update"}:
        return None  # the deletions decide, as in a file
    if identity.has_repeats:
        return f"values of {format_names([identity.field or 'the key'])} repeat"
    # A short sample may not show any id's second record.
    return "a later record can remove an id" if overrides.where or overrides.delete_when else None


def _find_timestamp_field(rows: list[SampledRow], fields: ColumnIndex) -> str | None:
    for path in filter(_EVENT_TIME_NAME.fullmatch, fields.names):
        timestamps = parse_timestamps(pa.array([str(row.fields.get(path)) for row in rows]))
        if (timestamps != NO_TIMESTAMP).mean() > 0.9:
            return path
    return None


def _find_location_fields(fields: ColumnIndex, notes: list[str]) -> list[str] | None:
    """Unlike a table of features, a business record has numbers beside its location that are no coordinates."""
    paths = [path for path in fields.names if not path.startswith(("old.", "old_"))]
    if not (pair := find_first_geographic_pair(paths)):
        return None
    names = [paths[index] for index in pair]
    notes.append(f"The point is the location in {format_names(names)}; --columns chooses other fields")
    return names


def _infer_point_settings(
    topic: str, rows: list[SampledRow], options: ReadOptions, overrides: SettingOverrides, notes: list[str]
) -> tuple[InferredSettings, SettingOverrides]:
    """Read `rows` as a JSON Lines file, and return its settings and `overrides` with the topic's spellings."""
    # The reader selects columns from its first rows, which must therefore have the most fields.
    documents = sorted((row.fields for row in rows), key=len, reverse=True)
    stream = io.BytesIO(msgspec.json.Encoder().encode_lines(documents))
    with open_source(stream, f"the sample of {topic}", replace(options, keeps_invalid_rows=True)) as source:
        statistics = collect_statistics(source, overrides)
        if statistics.row_filter:
            notes += statistics.row_filter.check_matches(source.name)
        inferred = infer_settings(source, statistics, overrides)
    notes += source.notes + inferred.notes
    return inferred, overrides.rename_fields(source.schema.extra_columns)


def _describe_table(
    rows: list[SampledRow], identity: RecordIdentity, overrides: SettingOverrides
) -> list[str]:
    source = format_names([identity.field]) if identity.field else "the record's key"
    notes = [f"The id is {source}; --id names another field"] if identity.id_from else []
    if identity.spans_partitions and not overrides.window:
        notes.append(
            "The records of one id are in several partitions, which have no order; key the records by id"
        )
    if not (overrides.where or overrides.delete_when) and (state := find_state_field(rows, identity.field)):
        path, values = state
        notes.append(
            f"{format_names([path])} changes between the records of an id ({format_names(values)}); "
            "--where or --delete-when selects the values that are live"
        )
    return notes
