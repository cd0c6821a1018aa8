"""Hash functions, seeded random words, and the 64-bit tags of ids.

The functions are implemented here instead of taken from NumPy, because stored sketches depend on their exact
output.

An integer id strictly within ±2^63 has the tag id + 2^63, and so does its canonical decimal string: 17 and "17"
are one id. Any other id is hashed as UTF-8 text, a UUID in its canonical form. Tag 0 means that the
point has no id.
"""

from enum import IntEnum
from numbers import Integral, Real
from typing import Any
from uuid import UUID

import numpy as np

from sketches.arrow_strings import get_arrow_strings
from sketches.errors import InvalidInputError
from sketches.jit import lean_inlined, lean_kernel
from sketches.threads import map_ranges

U64 = np.uint64


class RandomStream(IntEnum):
    """The independent sequences that `generate_random_words` derives from one seed."""

    ITEM = 1
    SHIFT = 2
    CELL = 3
    LEVEL = 4
    PROJECTION = 100


def _mix_bits(word: Any) -> Any:
    """MurmurHash3's finalizer: a bijection on 64 bits in which each input bit affects every output bit."""
    word = (word ^ (word >> U64(33))) * U64(0xFF51AFD7ED558CCD)
    word = (word ^ (word >> U64(33))) * U64(0xC4CEB9FE1A85EC53)
    return word ^ (word >> U64(33))


mix_bits = lean_inlined(_mix_bits)


def generate_random_words(seed: int, stream: RandomStream, count: int) -> np.ndarray:
    """Return the first `count` uint64 words of `stream` for `seed`."""
    start = _mix_bits(_mix_bits(np.array([seed], U64)) + U64(stream))
    return _mix_bits(start + np.arange(count, dtype=U64) * U64(0x9E3779B97F4A7C15))


TAG_OFFSET = U64(2**63)
_MINUS, _ZERO = b"-0"
_MIN_TASK_IDS = 1 << 14


@lean_inlined
def parse_integer_tag(text: np.ndarray, start: int, end: int) -> np.uint64:
    """Return the tag of `text[start:end]` if it is a canonical decimal integer within ±2^63, or else 0."""
    is_negative = end > start and text[start] == _MINUS
    first, value = start + is_negative, U64(0)
    if not 0 < end - first <= 19 or (text[first] == _ZERO and end - start > 1):
        return U64(0)
    for index in range(first, end):
        digit = U64(text[index] - _ZERO)
        if digit > U64(9):
            return U64(0)
        value = value * U64(10) + digit
    if value >= TAG_OFFSET:
        return U64(0)
    return TAG_OFFSET - value if is_negative else TAG_OFFSET + value


@lean_kernel
def _hash_texts(text: np.ndarray, starts: np.ndarray, ends: np.ndarray, tags: np.ndarray) -> None:
    """Fill in the tag of each text. One kernel call is many times faster than a library call per id."""
    for row in range(len(tags)):
        start, end = starts[row], ends[row]
        tags[row] = parse_integer_tag(text, start, end)
        if not tags[row]:
            state = mix_bits(U64(end - start + 1))
            for first in range(start, end, 8):
                word = U64(0)
                if first + 8 <= len(text):  # the compiler merges these loads into one
                    for byte in range(8):
                        word |= U64(text[U64(first + byte)]) << U64(8 * byte)
                else:
                    for byte in range(end - first):
                        word |= U64(text[U64(first + byte)]) << U64(8 * byte)
                excess_bits = U64(8 * max(first + 8 - end, 0))
                state = mix_bits(state ^ (word << excess_bits >> excess_bits))
            tags[row] = max(state, U64(1))


def _compute_text_tags(text: Any, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    tags, characters = np.empty(len(starts), U64), np.frombuffer(text, np.uint8)
    characters.flags.writeable = False  # so that all sources share one compiled signature

    def hash_range(first: int, stop: int) -> None:
        rows = slice(first, stop)
        _hash_texts(characters, starts[rows].astype(np.int64), ends[rows].astype(np.int64), tags[rows])

    map_ranges(hash_range, len(tags), _MIN_TASK_IDS)
    return tags


def encode_id(value: Any) -> bytes:
    """Return an id as UTF-8 text, which is empty for None.

    Raises:
        InvalidInputError: `value` is not a string, a UUID, an integer or a float that holds an integer exactly.
    """
    if isinstance(value, str):
        return value.encode("utf-8", "surrogatepass")
    if value is None:
        return b""
    if isinstance(value, UUID):
        return str(value).encode()
    is_exact_float = (
        isinstance(value, float | np.floating) and abs(float(value)) < 2**53 and value == int(value)
    )
    if (isinstance(value, Integral) and not isinstance(value, bool)) or is_exact_float:
        return b"%d" % int(value)
    hint = ": a float may have lost digits" if isinstance(value, Real) else ""
    raise InvalidInputError(f"ids must be UUIDs, integers or strings, but one is {value!r}{hint}")


def _compute_string_tags(ids: list[Any]) -> np.ndarray | None:
    """Return the tags of `ids` without a call per id, or None unless all are strings without a NUL."""
    try:
        text = "\0".join(ids).encode("utf-8", "surrogatepass")
    except TypeError:
        return None
    separators = np.flatnonzero(np.frombuffer(text, np.uint8) == 0)
    if len(separators) != len(ids) - 1:
        return None
    bounds = np.concatenate([[-1], separators, [len(text)]])
    return _compute_text_tags(text, bounds[:-1] + 1, bounds[1:])


def _compute_unicode_array_tags(ids: np.ndarray) -> np.ndarray:
    codes = np.ascontiguousarray(ids).view(np.uint32)
    if codes.max(initial=0) >= 0x80:  # not ASCII, or not in native byte order
        return _compute_list_tags(ids.tolist())
    starts = np.arange(len(ids)) * (ids.itemsize // 4)
    return _compute_text_tags(codes.astype(np.uint8), starts, starts + np.strings.str_len(ids))


def _compute_list_tags(ids: list[Any]) -> np.ndarray:
    if (tags := _compute_string_tags(ids)) is not None:
        return tags
    if set(map(type, ids)) == {int} and (numbers := np.array(ids)).dtype.kind in "iu":
        return _compute_integer_tags(numbers)
    texts = list(map(encode_id, ids))
    offsets = np.cumsum([0, *map(len, texts)])
    tags = _compute_text_tags(b"".join(texts), offsets[:-1], offsets[1:])
    if None in ids:
        tags[[value is None for value in ids]] = 0
    return tags


def _compute_integer_tags(numbers: np.ndarray) -> np.ndarray:
    tags = np.bitwise_xor(numbers, TAG_OFFSET, dtype=U64, casting="unsafe")
    if numbers.dtype.kind == "u" or not tags.all():
        out_of_range = tags < TAG_OFFSET if numbers.dtype.kind == "u" else tags == 0
        tags[out_of_range] = _compute_list_tags(numbers[out_of_range].astype(str).tolist())
    return tags


def get_arrow_text_buffers(strings: Any) -> tuple[Any, np.ndarray]:
    """Return the concatenated UTF-8 bytes of an Arrow array of n strings, and their (n + 1,) offsets."""
    strings = strings.combine_chunks() if hasattr(strings, "chunks") else strings
    _, offsets, text = strings.buffers()
    offset_bytes = 4 if str(strings.type) == "string" else 8
    return text or b"", np.frombuffer(
        offsets, f"i{offset_bytes}", len(strings) + 1, offset_bytes * strings.offset
    )


def _compute_arrow_tags(ids: Any) -> np.ndarray:
    ids = ids.combine_chunks() if hasattr(ids, "chunks") else ids
    type_name = str(ids.type)
    if ids.null_count == len(ids):
        return np.zeros(len(ids), U64)
    if type_name in ("string", "large_string"):
        text, offsets = get_arrow_text_buffers(ids)
        tags = _compute_text_tags(text, offsets[:-1], offsets[1:])
    elif type_name.startswith(("int", "uint")):
        tags = _compute_integer_tags((ids.fill_null(0) if ids.null_count else ids).to_numpy())
    else:
        return _compute_list_tags(ids.to_pylist())
    if ids.null_count:
        tags[np.asarray(ids.is_null())] = 0
    return tags


def compute_tags(ids: Any, count: int) -> np.ndarray:
    """Return the (count,) uint64 tags of `ids`: None, one id, or a list or array of `count` ids.

    Raises:
        InvalidInputError: `ids` has another shape, or contains a value that is not an integer, a string or a UUID.
    """
    if ids is None:
        return np.zeros(count, U64)
    if isinstance(ids, str | Integral | UUID):
        ids = [ids]
    if isinstance(ids, set | dict | bytes) or not hasattr(ids, "__len__") or getattr(ids, "ndim", 1) != 1:
        raise InvalidInputError(
            f"ids must be a flat list or array with one id per point, not this {type(ids).__name__}"
        )
    if len(ids) != count:
        raise InvalidInputError(f"there are {len(ids)} ids for {count} points: give one id per point")
    if type(ids) is np.ndarray and ids.dtype.kind == "U" and ids.itemsize:
        return _compute_unicode_array_tags(ids)
    if (strings := get_arrow_strings(ids)) is not None and not strings.null_count:
        return _compute_arrow_tags(strings)
    if hasattr(ids, "to_pylist"):
        return _compute_arrow_tags(ids)
    if isinstance(ids, np.ndarray) and type(ids) is not np.ndarray and np.ma.is_masked(ids):
        return _compute_list_tags(ids.tolist())  # a masked id becomes None, like a null in Arrow
    if hasattr(ids, "__array__") and (numbers := np.asarray(ids)).dtype.kind in "iu":
        return _compute_integer_tags(numbers)
    return _compute_list_tags(
        ids.tolist() if hasattr(ids, "tolist") else ids if type(ids) is list else list(ids)
    )
