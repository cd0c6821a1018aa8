"""Validation of keys. This module does not load numba, so clients and decoders can use it.

A key is text. An integer is the same key as its decimal text.
"""

from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sketches.errors import InvalidInputError
from sketches.limits import MAX_KEY_BYTES

_MISSING_KEY = "the key is missing: drop the row, or give it a key"


def _describe_long_key(byte_count: int) -> str:
    return f"the key has {byte_count:,} bytes, above the limit of {MAX_KEY_BYTES:,}: shorten it"


def normalize_key(label: Any) -> str:
    """Return the text of the key `label`.

    Raises:
        InvalidInputError: `label` is missing, too long, or not a string or an integer.
    """
    if label is None or (isinstance(label, float) and label != label):
        raise InvalidInputError(_MISSING_KEY)
    if not isinstance(label, str | Integral) or isinstance(label, bool):
        raise InvalidInputError(
            f"the key has type {type(label).__name__}, but must be a string or an integer: convert it"
        )
    try:
        encoded = label.encode() if isinstance(label, str) else b"%d" % int(label)
    except ValueError as error:
        raise InvalidInputError(f"the key cannot be encoded as UTF-8 ({error}): correct it") from None
    if len(encoded) > MAX_KEY_BYTES:
        raise InvalidInputError(_describe_long_key(len(encoded)))
    return encoded.decode()


class KeyColumn:
    """The key of each of n rows.

    Attributes:
        texts: An Arrow array of n large strings, which is null where a row's key is invalid.
        errors: The error message of each of those rows, by ascending row index.
    """

    def __init__(self, texts: pa.Array, errors: dict[int, str]) -> None:
        self.texts, self.errors = texts, errors

    def exclude_rows(self, errors: dict[int, str]) -> KeyColumn:
        """Return a column in which the rows of `errors` are invalid too, with those messages."""
        if not errors:
            return self
        is_invalid = np.zeros(len(self.texts), bool)
        is_invalid[list(errors)] = True
        return KeyColumn(
            pc.if_else(is_invalid, None, self.texts), dict(sorted((self.errors | errors).items()))
        )

    @cached_property
    def dictionary(self) -> tuple[list[str], np.ndarray]:
        """The distinct valid keys in order of first occurrence, and each row's index into them, or -1."""
        encoded = self.texts.dictionary_encode()
        indices = encoded.indices.fill_null(-1) if self.errors else encoded.indices
        return encoded.dictionary.to_numpy(zero_copy_only=False).tolist(), indices.to_numpy()


def parse_keys(keys: Any, row_count: int) -> KeyColumn:
    """Return the column for `keys`: one key, or a list, array or data frame column of `row_count` keys.

    Raises:
        InvalidInputError: `keys` has another shape.
    """
    if isinstance(keys, str | Integral):
        try:
            return KeyColumn(pa.repeat(pa.scalar(normalize_key(keys), pa.large_string()), row_count), {})
        except InvalidInputError as error:
            return KeyColumn(
                pa.nulls(row_count, pa.large_string()), dict.fromkeys(range(row_count), str(error))
            )
    if isinstance(keys, set | dict | bytes) or not hasattr(keys, "__len__") or getattr(keys, "ndim", 1) != 1:
        raise InvalidInputError(
            f"keys must be one key, or a flat list or array with one key per point, not this {type(keys).__name__}"
        )
    if len(keys) != row_count:
        raise InvalidInputError(f"there are {len(keys)} keys for {row_count} points: give one key per point")
    if (texts := _convert_to_texts(keys)) is None:
        labels = keys.to_pylist() if hasattr(keys, "to_pylist") else np.asanyarray(keys, object).tolist()
        return _parse_labels(labels)
    lengths = pc.binary_length(texts)
    if not texts.null_count and (pc.max(lengths).as_py() or 0) <= MAX_KEY_BYTES:
        return KeyColumn(texts, {})
    byte_counts = lengths.fill_null(-1).to_numpy()
    is_invalid = (byte_counts < 0) | (byte_counts > MAX_KEY_BYTES)
    errors = {
        row: _MISSING_KEY if byte_counts[row] < 0 else _describe_long_key(byte_counts[row])
        for row in np.flatnonzero(is_invalid).tolist()
    }
    return KeyColumn(texts, {}).exclude_rows(errors)


def _convert_to_texts(keys: Any) -> pa.Array | None:
    """Return `keys` as large strings, or None unless they are all strings or all integers, apart from nulls."""
    if isinstance(keys, np.ndarray) and keys.dtype.kind == "U" and _has_embedded_nul(keys):
        return None
    try:
        array = keys if isinstance(keys, pa.Array | pa.ChunkedArray) else pa.array(keys, from_pandas=True)
    except pa.ArrowException, ValueError, TypeError, OverflowError:
        return None
    if pa.types.is_dictionary(array.type):
        array = array.cast(array.type.value_type)
    if not (
        pa.types.is_integer(array.type) or array.type in (pa.string(), pa.large_string(), pa.string_view())
    ):
        return None
    texts = array.cast(pa.large_string())
    return texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts


def _has_embedded_nul(strings: np.ndarray) -> bool:
    """Arrow ends a fixed-width string at its first NUL character, which would merge distinct keys."""
    characters = np.ascontiguousarray(strings).view(np.uint32)
    return bool(np.count_nonzero(characters) != np.strings.str_len(np.asarray(strings)).sum())


def _parse_labels(labels: list[Any]) -> KeyColumn:
    texts, errors = list[str | None](), {}
    for row, label in enumerate(labels):
        try:
            texts.append(normalize_key(label))
        except InvalidInputError as error:
            texts.append(None)
            errors[row] = str(error)
    return KeyColumn(pa.array(texts, pa.large_string()), errors)


def find_invalid_keys(keys: Any, row_count: int) -> dict[int, str]:
    """Return the error message of each row whose key is missing, too long or of another type, by row index.

    Raises:
        InvalidInputError: `keys` is not one key or `row_count` keys.
    """
    return parse_keys(keys, row_count).errors
