"""Deserialises Protobuf messages to dicts, by a descriptor from a Schema Registry or from a file.

Import this module only for a stream that needs it: it requires the `registry` extra.
"""

from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any

# This import adds Google's and Confluent's common types, which a registry does not serve, to the default pool.
import confluent_kafka.schema_registry.common.protobuf  # noqa: F401
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor import Descriptor, FieldDescriptor, FileDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from streamproc.errors import ConfigError

type _Converter = Callable[[Any], object]

_PROTOC_COMMAND = "protoc --include_imports --descriptor_set_out=FILE your.proto"
_MAX_VARINT_BYTES = 5
_MAX_MESSAGE_DEPTH = 32
_MAX_DECIMAL_BYTES = 128


def parse_file_descriptor(data: bytes, name: str) -> FileDescriptorProto:
    """Return the serialised .proto file in `data`, under the `name` by which other files import it."""
    file = FileDescriptorProto.FromString(data)
    file.name = name
    return file


def link_files(files: Iterable[FileDescriptorProto]) -> list[FileDescriptor]:
    """Return the descriptor of each of `files`, which may import each other and the common types.

    Raises:
        KeyError: An imported file is missing.
        TypeError: A file is invalid.
    """
    pool, by_name = descriptor_pool.DescriptorPool(), {file.name: file for file in files}
    visited: set[str] = set()

    def add_file(name: str) -> None:
        if name not in visited:
            visited.add(name)
            if (file := by_name.get(name)) is None:
                file = FileDescriptorProto.FromString(
                    descriptor_pool.Default().FindFileByName(name).serialized_pb
                )
            for dependency in file.dependency:
                add_file(dependency)
            pool.Add(file)

    for name in by_name:
        add_file(name)
    return [pool.FindFileByName(name) for name in by_name]


@lru_cache(maxsize=4)
def load_message_type(path: str, message_name: str) -> Descriptor:
    """Return the message type `message_name` in the `FileDescriptorSet` at `path`.

    Raises:
        ConfigError: The file is unreadable or has no such message.
    """
    try:
        files = link_files(FileDescriptorSet.FromString(Path(path).read_bytes()).file)
    except OSError as error:
        raise ConfigError(f"protobuf_descriptor {path!r} cannot be read: {error.strerror}") from None
    except DecodeError, KeyError, TypeError:
        files = []
    if not files:
        raise ConfigError(
            f"protobuf_descriptor {path!r} is not a complete descriptor set; create it with `{_PROTOC_COMMAND}`"
        )
    try:
        return files[0].pool.FindMessageTypeByName(message_name)
    except KeyError:
        names = [
            message.full_name for file in reversed(files) for message in file.message_types_by_name.values()
        ]
        raise ConfigError(
            f"protobuf_message {message_name!r} is not in {path}, which has {', '.join(names[:10])}"
        ) from None


def read_message(message_type: Descriptor, data: bytes, *, is_key: bool = False) -> dict[str, object]:
    """Return the fields of the message in `data`, by their names in the .proto file.

    An unset field is None if it has presence, and otherwise has its default. An enum gives its name.

    Raises:
        ValueError: `data` is not a valid message, or it is a key with unknown fields, which no id would represent.
    """
    try:
        message = message_factory.GetMessageClass(message_type).FromString(data)
        if is_key and len(UnknownFieldSet(message)):
            raise ValueError("the key has unknown fields")
        return _convert_fields(message)
    except (DecodeError, ArithmeticError, RecursionError) as error:
        raise ValueError(str(error)) from None


def read_indexed_message(file: FileDescriptor, data: bytes, *, is_key: bool = False) -> dict[str, object]:
    """Like `read_message`, for `data` that starts with the indices of its message type within `file`."""
    indices, body = split_message_indices(data)
    return read_message(_find_message_type(file, indices), body, is_key=is_key)


def split_message_indices(data: bytes) -> tuple[tuple[int, ...], bytes]:
    """Return Confluent's message indices and the rest of `data`. They are a count and as many zigzag varints.

    Raises:
        ValueError: The indices are malformed.
    """
    count, position = _read_index(data, 0)
    if count > _MAX_MESSAGE_DEPTH:
        raise ValueError(f"there are {count} message indices, and the limit is {_MAX_MESSAGE_DEPTH}")
    indices = []
    for _ in range(count):
        index, position = _read_index(data, position)
        indices.append(index)
    return tuple(indices) or (0,), data[position:]


def _read_index(data: bytes, start: int) -> tuple[int, int]:
    value = 0
    for size, byte in enumerate(data[start : start + _MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * size
        if byte < 0x80 and value % 2 == 0:  # an odd zigzag value is negative
            return value >> 1, start + size + 1
        if byte < 0x80:
            break
    raise ValueError("a message index is malformed")


@lru_cache(maxsize=1024)
def _find_message_type(file: FileDescriptor, indices: tuple[int, ...]) -> Descriptor:
    # Only the serialised file lists its messages in the order of their declaration.
    candidates: Sequence[Any] = FileDescriptorProto.FromString(file.serialized_pb).message_type
    names = [file.package] if file.package else []
    for index in indices:
        if index >= len(candidates):
            raise ValueError(f"the schema has no message at the indices {list(indices)}")
        names.append(candidates[index].name)
        candidates = candidates[index].nested_type
    return file.pool.FindMessageTypeByName(".".join(names))


def _convert_fields(message: Any) -> dict[str, object]:
    defaults, converters = _compile_message_type(message.DESCRIPTOR)
    record = defaults.copy()
    for field, value in message.ListFields():
        if (entry := converters.get(field.number)) is not None:  # extensions are ignored
            name, convert = entry
            record[name] = value if convert is None else convert(value)
    return record


@lru_cache(maxsize=4096)
def _compile_message_type(
    message_type: Descriptor,
) -> tuple[dict[str, object], dict[int, tuple[str, _Converter | None]]]:
    """Return the value of each unset field by name, and each field's name and converter by number."""
    defaults: dict[str, object] = {}
    converters = {}
    for field in message_type.fields:
        convert = _create_converter(field)
        converters[field.number] = field.name, convert
        is_null = field.is_repeated or (field.has_presence and not field.has_default_value)
        defaults[field.name] = (
            None if is_null else convert(field.default_value) if convert else field.default_value
        )
    return defaults, converters


def _create_converter(field: FieldDescriptor) -> _Converter | None:
    """Return the converter for the whole value of `field`, or None if it needs none."""
    if field.message_type is not None and field.message_type.GetOptions().map_entry:
        convert_value = _create_converter(field.message_type.fields_by_name["value"]) or (lambda value: value)
        return lambda entries: {str(key): convert_value(value) for key, value in entries.items()}
    convert = _create_item_converter(field)
    if not field.is_repeated:
        return convert
    return list if convert is None else lambda items: list(map(convert, items))


def _create_item_converter(field: FieldDescriptor) -> _Converter | None:
    if field.enum_type is not None:
        names = {value.number: value.name for value in reversed(field.enum_type.values)}
        return lambda number: names.get(number, number)
    if field.message_type is None:
        return None
    if field.message_type.file.name == "google/protobuf/wrappers.proto":
        return lambda wrapper: wrapper.value
    if field.message_type.full_name == "confluent.type.Decimal":
        return _convert_decimal
    return _convert_fields


def _convert_decimal(decimal: Any) -> Decimal | None:
    if len(decimal.value) > _MAX_DECIMAL_BYTES or abs(decimal.scale) > 300:
        return None
    return Decimal(f"{int.from_bytes(decimal.value, signed=True)}e{-decimal.scale}")
