"""Removes Schema Registry framing: Avro and Protobuf become dicts, and JSON becomes its plain text."""

import base64
import io
import json
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import msgspec

from streamproc.batches import Headers, RecordBatch, Reject
from streamproc.config import Config
from streamproc.config_tables import RecordSettings
from streamproc.errors import KafkaUnavailableError, UserError
from streamproc.pipeline.decoders.arrow import FRAME_MAGIC

if TYPE_CHECKING:
    from confluent_kafka.schema_registry import Schema
    from google.protobuf.descriptor_pb2 import FileDescriptorProto

# A registry node can briefly deny a schema that another node has just registered. A schema counts as missing only
# after it has been denied for this long.
MISSING_SCHEMA_TIMEOUT_SECONDS = 20.0

# By magic byte, the length of a prefix: that byte, followed by a schema id or a GUID.
_PREFIX_SIZES = {b"\0": 5, b"\1": 17}
_MAX_SCHEMA_ID = 2**31 - 1
_SCHEMA_NOT_FOUND = 40403
_JAVA_LONG_SIZE = 8
_FORMAT_NAMES = {"AVRO": "Avro", "JSON": "JSON", "PROTOBUF": "Protobuf"}
_EXTRA_REMEDY = "needs the registry extra; run pip install '.[registry]' in the checkout"
_MAX_MISSING_PREFIXES = 100_000
# Replaces a value that cannot be read. It is invalid JSON and, unlike None, not a tombstone.
_UNREADABLE_VALUE = b"\0"
# The client has no default timeout, and the worker does the retrying.
_DEFAULT_PROPERTIES = {"timeout": 10, "max.retries": 0}
_INTEGER_PROPERTIES = ("timeout", "max.retries", "cache.capacity", "retries.wait.ms", "retries.max.wait.ms")


class _FramingError(Exception):
    """A key or value cannot be read under the schema that it names."""


class _SchemaNotFoundError(Exception):
    """The registry answered that a schema does not exist."""


class _WriterSchema(NamedTuple):
    schema_type: str
    read_avro: Callable[[io.BytesIO], Any] | None = None
    read_protobuf: Callable[..., Any] | None = None


def has_magic_byte(data: object) -> TypeGuard[bytes]:
    """Return whether `data` starts as a Schema Registry prefix does."""
    return isinstance(data, bytes) and data[:1] in _PREFIX_SIZES


def remove_framing(
    values: Sequence[bytes | None],
    keys: Sequence[bytes | None] | None,
    headers: Sequence[Headers],
    properties: Mapping[str, object],
) -> tuple[list[object], list[object] | None, list[Reject]]:
    """Return the deserialised values and keys, and a reject for each record that cannot be read.

    Unframed values and keys are returned unchanged. `keys` may be None if the stream ignores them.

    Raises:
        KafkaUnavailableError: The registry cannot be reached or refuses a request.
    """
    registry = _get_registry(properties)
    value_headers = _read_headers(headers, "__value_schema_id")
    key_headers = _read_headers(headers, "__key_schema_id")
    registry.load_schemas(map(_find_prefix, values, value_headers, strict=True))
    plain_values: list[object] = list(values)
    plain_keys: list[object] = list(keys or ())
    if keys is not None:
        registry.load_schemas(key_headers)
        registry.load_key_schemas(
            key for key, header in zip(keys, key_headers, strict=True) if header is None
        )
    rejects = []
    for index, value in enumerate(values):
        try:
            if keys is not None:
                plain_keys[index] = None  # remains if the key is unreadable, so that no other id is affected
                plain_keys[index] = registry.read_key(keys[index], key_headers[index])
            plain_values[index] = registry.read_value(value, value_headers[index])
        except _FramingError as error:
            plain_values[index] = _UNREADABLE_VALUE
            rejects.append(Reject(index, str(error)))
    return plain_values, None if keys is None else plain_keys, rejects


def read_protobuf_values(
    values: Sequence[bytes | None], settings: RecordSettings
) -> tuple[list[object], list[Reject]]:
    """Return `values` as deserialised by the descriptor file in `settings`, and a reject for each invalid one.

    A registry prefix is skipped. Tombstones, JSON objects and Arrow frames are returned unchanged. No message
    starts as any of these do.

    Raises:
        UserError: The `registry` extra is not installed, or the descriptor file is invalid.
    """
    try:
        from streamproc.pipeline.decoders import protobuf
    except ImportError:
        raise UserError(f"protobuf_descriptor {_EXTRA_REMEDY}") from None
    message_type = protobuf.load_message_type(settings.protobuf_descriptor, settings.protobuf_message)
    records: list[object] = list(values)
    rejects = []
    for index, value in enumerate(values):
        if value is None or value.startswith((b'{"', FRAME_MAGIC)):
            continue
        try:
            if prefix_size := _PREFIX_SIZES.get(value[:1]):
                _, value = protobuf.split_message_indices(value[prefix_size:])
            records[index] = protobuf.read_message(message_type, value)
        except ValueError as error:
            records[index] = _UNREADABLE_VALUE
            rejects.append(
                Reject(index, f"not a valid {settings.protobuf_message} message: {str(error)[:200]}")
            )
    return records, rejects


def find_key_schemas(records: RecordBatch, config: Config) -> list[str | None]:
    """Return the schema that the key of each record is prefixed with, such as "schema 7".

    A prefix is part of the bytes that Kafka hashes and compacts by, so one id under two prefixes is two keys.
    The result is "" for a key without a prefix. It is None for a key that starts with a magic byte but is not
    valid under that schema: among binary keys, some are valid by chance, so this is no evidence of a change.

    Raises:
        KafkaUnavailableError: The registry cannot be reached or refuses a request.
    """
    if not config.schema_registry:
        return [""] * len(records)
    registry = _get_registry(config.schema_registry)
    headers = _read_headers(records.headers, "__key_schema_id")
    keys = [key if header is None else None for key, header in zip(records.keys, headers, strict=True)]
    registry.load_key_schemas(keys)
    return [registry.find_key_schema(key) if has_magic_byte(key) else "" for key in keys]


def _read_headers(headers: Sequence[Headers], name: str) -> list[bytes | None]:
    return [dict(pairs).get(name) if pairs else None for pairs in headers]


def _find_prefix(data: bytes | None, header: bytes | None) -> bytes | None:
    """Return the schema prefix from `header` or from the start of `data`. It may be malformed."""
    if data is None or header is not None:
        return data if data is None else header
    return data[: _PREFIX_SIZES[data[:1]]] if data[:1] in _PREFIX_SIZES else None


def _is_valid_prefix(prefix: bytes) -> bool:
    if len(prefix) != _PREFIX_SIZES.get(prefix[:1]):
        return False
    return prefix[0] == 1 or int.from_bytes(prefix[1:]) <= _MAX_SCHEMA_ID


def _parse_schema_id(prefix: bytes) -> int | str:
    return str(uuid.UUID(bytes=prefix[1:])) if prefix[0] else int.from_bytes(prefix[1:])


class _SchemaRegistry:
    """A registry client with a cache of writer schemas by prefix. The sketch agent and the labeller share it."""

    def __init__(self, properties: dict[str, Any]) -> None:
        try:
            import fastavro
            from confluent_kafka.schema_registry import SchemaRegistryClient

            from streamproc.pipeline.decoders import protobuf
        except ImportError:
            raise UserError(f"[schema_registry] {_EXTRA_REMEDY}") from None
        try:
            integers = {
                name: int(value)
                for name in _INTEGER_PROPERTIES
                if isinstance(value := properties.get(name), str)
            }
            self._client = SchemaRegistryClient(_DEFAULT_PROPERTIES | properties | integers)
            # A client caches a schema by id, whatever its format, so descriptors need their own.
            self._descriptor_client = SchemaRegistryClient(_DEFAULT_PROPERTIES | properties | integers)
        except (ValueError, TypeError, OSError) as error:
            # Only this message is known to hold property names and no values.
            cause = str(error)
            if not cause.startswith("Unrecognized properties"):
                cause = "check that `url` starts with http, that credentials are USER:PASSWORD, and that files exist"
            raise UserError(f"[schema_registry] is not valid: {cause}") from None
        self._fastavro, self._protobuf = fastavro, protobuf
        self._lock = threading.Lock()
        self._schemas: dict[bytes, _WriterSchema] = {}
        self._missing_prefixes: set[bytes] = set()  # denied for the whole timeout
        self._binary_key_sizes: set[int] = set()
        self._has_framed_keys = False

    def load_schemas(self, prefixes: Iterable[bytes | None]) -> None:
        """Fetch the schemas that are not cached. One timeout covers all those that are denied for the first time."""
        with self._lock:
            denied = self._fetch_schemas(
                {prefix for prefix in prefixes if prefix and _is_valid_prefix(prefix)}
            )
            self._wait_for_schemas(denied - self._missing_prefixes)

    def load_key_schemas(self, keys: Iterable[bytes | None]) -> None:
        """Like `load_schemas`, for keys whose first bytes may resemble a prefix by chance."""
        sizes = {prefix: len(key) for key in keys if key and (prefix := _find_prefix(key, None))}
        with self._lock:
            # Small binary integers read as schema id 0, which no registry assigns.
            prefixes = {prefix for prefix in sizes if any(prefix[1:]) and _is_valid_prefix(prefix)}
            if self._has_framed_keys:
                self._wait_for_schemas(self._fetch_schemas(prefixes) - self._missing_prefixes)
                return
            denied = self._fetch_schemas(prefixes - self._missing_prefixes)
            # Binary keys have many distinct prefixes, so the timeout is spent once per key size.
            self._wait_for_schemas(
                {prefix for prefix in denied if sizes[prefix] not in self._binary_key_sizes}
            )
            denied -= self._schemas.keys()
            self._binary_key_sizes.update(sizes[prefix] for prefix in denied)
            self._record_missing(denied)

    def read_value(self, value: bytes | None, header: bytes | None) -> object:
        """Deserialise a value whose schema has been loaded. Raises `_FramingError`."""
        if value is None or (prefix := _find_prefix(value, header)) is None:
            return value
        record = self._read_body(prefix, value if header is not None else value[len(prefix) :], is_key=False)
        if self._schemas[prefix].read_avro and not isinstance(record, dict):
            raise _FramingError(f"under schema {_parse_schema_id(prefix)} the value is not an Avro record")
        return record

    def read_key(self, key: bytes | None, header: bytes | None) -> object:
        """Deserialise a key whose schema has been loaded, or return a binary key as is. Raises `_FramingError`."""
        if key is None or (prefix := _find_prefix(key, header)) is None:
            return key
        try:
            record = self._read_body(prefix, key if header is not None else key[len(prefix) :], is_key=True)
        except _FramingError as error:
            is_missing = prefix not in self._schemas
            if is_missing and (
                header is not None or (self._has_framed_keys and prefix in self._missing_prefixes)
            ):
                raise _FramingError(f"the key cannot be read: {error}") from None
            return key
        # A Java Long can be valid under some schema by chance, so it is no evidence about other keys.
        self._has_framed_keys |= header is None and len(key) != _JAVA_LONG_SIZE
        return record

    def find_key_schema(self, key: bytes) -> str | None:
        """Return the name of the schema in the prefix of `key`, or None if `key` is not valid under it."""
        prefix = key[: _PREFIX_SIZES[key[:1]]]
        # Only a Java Long is likely to resemble a framed key, so other keys need not be parsed twice.
        if prefix not in self._schemas or (len(key) == _JAVA_LONG_SIZE and self.read_key(key, None) is key):
            return None
        return f"schema {_parse_schema_id(prefix)}"

    def _read_body(self, prefix: bytes, body: bytes, *, is_key: bool) -> object:
        """A key must be exactly one datum, or distinct binary keys would be read as the same id."""
        if (schema := self._schemas.get(prefix)) is None:
            if len(prefix) != _PREFIX_SIZES.get(prefix[:1]):
                raise _FramingError("the Schema Registry prefix is cut short or has an unknown magic byte")
            raise _FramingError(
                f"the Schema Registry has no schema {_parse_schema_id(prefix)}; "
                "check that `url` under [schema_registry] is the registry that the producer uses"
            )
        try:
            if schema.read_avro is not None:
                stream = io.BytesIO(body)
                record = schema.read_avro(stream)
                if is_key and stream.tell() < len(body):
                    raise ValueError("trailing bytes")
                return record
            if schema.read_protobuf is not None:
                return schema.read_protobuf(body, is_key=is_key)
            if schema.schema_type == "JSON":
                if is_key:
                    msgspec.json.decode(body)
                return body
        except Exception as error:  # fastavro raises many types for corrupt data
            format_name = _FORMAT_NAMES[schema.schema_type]
            raise _FramingError(
                f"not valid {format_name} under schema {_parse_schema_id(prefix)} ({type(error).__name__})"
            ) from None
        raise _FramingError(
            f"schema {_parse_schema_id(prefix)} is {schema.schema_type[:200]}; write Avro, Protobuf or JSON"
        )

    def _wait_for_schemas(self, prefixes: set[bytes]) -> None:
        deadline, delay = time.monotonic() + MISSING_SCHEMA_TIMEOUT_SECONDS, 0.05
        while prefixes and (remaining := deadline - time.monotonic()) > 0:
            time.sleep(min(delay, remaining))
            prefixes, delay = self._fetch_schemas(prefixes), min(2 * delay, 2.0)
        self._record_missing(prefixes)

    def _record_missing(self, prefixes: set[bytes]) -> None:
        if len(self._missing_prefixes) > _MAX_MISSING_PREFIXES:
            self._missing_prefixes.clear()
        self._missing_prefixes |= prefixes

    def _fetch_schemas(self, prefixes: set[bytes]) -> set[bytes]:
        """Request each uncached schema once, and return the prefixes that the registry denied."""
        denied = set()
        for prefix in prefixes - self._schemas.keys():
            try:
                self._schemas[prefix] = self._compile_schema(prefix)
            except _SchemaNotFoundError:
                denied.add(prefix)
        return denied

    def _fetch_schema(self, prefix: bytes, schema_format: str | None = None) -> Schema:
        schema_id = _parse_schema_id(prefix)
        client = self._descriptor_client if schema_format else self._client
        if isinstance(schema_id, int):
            return _send_request(partial(client.get_schema, schema_id, None, schema_format))
        try:
            return _send_request(
                partial(client.get_schema_by_guid, schema_id, schema_format), any_404_is_missing=True
            )
        except _SchemaNotFoundError:
            # A registry without GUIDs answers a plain 404, and so does a wrong `url`. This request tells them apart.
            _send_request(partial(self._client.get_schema, _MAX_SCHEMA_ID))
            raise

    def _compile_schema(self, prefix: bytes) -> _WriterSchema:
        schema = self._fetch_schema(prefix)
        if (schema_type := schema.schema_type or "AVRO") == "PROTOBUF":
            return self._compile_protobuf(self._fetch_schema(prefix, "serialized"))
        if schema_type != "AVRO":
            return _WriterSchema(schema_type)
        try:
            named_schemas: dict[str, Any] = {}
            self._load_references(schema, named_schemas, set())
            definition = json.loads(schema.schema_str or "")
            if definition in ("bytes", {"type": "bytes"}):  # Confluent writes these without a length
                return _WriterSchema(schema_type, io.BytesIO.read)
            # A record of one field has that field's encoding, and lets any schema refer to named types.
            container = {
                "type": "record",
                "name": "_Datum",
                "fields": [{"name": "datum", "type": definition}],
            }
            parsed = self._fastavro.parse_schema(container, named_schemas)
        except KafkaUnavailableError, _SchemaNotFoundError:
            raise
        except Exception:  # fastavro raises many types for an invalid schema
            return _WriterSchema("invalid Avro")
        read_container: Callable[..., Any] = self._fastavro.schemaless_reader
        return _WriterSchema(schema_type, lambda stream: read_container(stream, parsed)["datum"])

    def _compile_protobuf(self, schema: Schema) -> _WriterSchema:
        try:
            files: dict[str, FileDescriptorProto] = {}
            self._load_protobuf_files(schema, "registry-schema.proto", files)
            root, *_ = self._protobuf.link_files(files.values())
        except KafkaUnavailableError, _SchemaNotFoundError:
            raise
        except Exception:  # protobuf raises many types for an invalid descriptor
            return _WriterSchema(
                "PROTOBUF, but the registry serves no valid descriptor for it, so it needs protobuf_descriptor"
            )
        return _WriterSchema("PROTOBUF", read_protobuf=partial(self._protobuf.read_indexed_message, root))

    def _load_protobuf_files(self, schema: Schema, name: str, files: dict[str, FileDescriptorProto]) -> None:
        files[name] = self._protobuf.parse_file_descriptor(
            base64.b64decode(schema.schema_str or "", validate=True), name
        )
        for reference in schema.references or ():
            if reference.name not in files:
                request = partial(
                    self._descriptor_client.get_version,
                    str(reference.subject),
                    reference.version or "latest",
                    True,
                    "serialized",
                )
                self._load_protobuf_files(_send_request(request).schema, str(reference.name), files)

    def _load_references(self, schema: Schema, named_schemas: dict[str, Any], visited: set[object]) -> None:
        for reference in schema.references or ():
            if (version := (reference.subject, reference.version)) not in visited:
                visited.add(version)
                referenced = _send_request(
                    partial(
                        self._client.get_version, str(reference.subject), reference.version or "latest", True
                    )
                ).schema
                self._load_references(referenced, named_schemas, visited)
                self._fastavro.parse_schema(json.loads(referenced.schema_str or ""), named_schemas)


def _send_request[T](request: Callable[[], T], *, any_404_is_missing: bool = False) -> T:
    """Call the registry client, and convert its failures to `_SchemaNotFoundError` or `KafkaUnavailableError`."""
    try:
        return request()
    except Exception as error:
        status = getattr(error, "http_status_code", None)
        if status == 404 and (any_404_is_missing or getattr(error, "error_code", None) == _SCHEMA_NOT_FOUND):
            raise _SchemaNotFoundError from None
        # The error's own text can include the URL, and the URL a password.
        cause = f"answered HTTP {status}" if status else f"cannot be reached ({type(error).__name__})"
        remedy = "the credentials" if status in (401, 403) else "that it is up, and `url`"
        raise KafkaUnavailableError(
            f"the Schema Registry {cause}; check {remedy} under [schema_registry]"
        ) from None


def _get_registry(properties: Mapping[str, object]) -> _SchemaRegistry:
    return _create_registry(tuple(sorted(properties.items())))


@lru_cache(maxsize=4)
def _create_registry(properties: tuple[tuple[str, object], ...]) -> _SchemaRegistry:
    return _SchemaRegistry(dict(properties))
