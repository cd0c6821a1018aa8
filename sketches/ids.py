"""The ids of sampled points: their storage in an item's payload, and their recovery from payloads and tags.

An array of ids is int64 if all are integers. Otherwise it holds objects: an `int`, a `str`, or None for an unknown
id. None in place of the array means that no id is known.

With `store_ids`, the payload has words for the id. They hold a text id as UTF-8, padded with 0xFF, which UTF-8 never
contains. They are zero for an integer id, which its tag determines, and for a point without an id.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from sketches.errors import InvalidInputError
from sketches.hashing import TAG_OFFSET, U64, encode_id, get_arrow_text_buffers, parse_integer_tag
from sketches.jit import lean_kernel
from sketches.limits import MAX_UNSTORED_ID, describe_long_id

_PADDING = 0xFF


class IdLayout(Protocol):
    """The part of a sketch's `Settings` that locates text ids in a payload."""

    @property
    def store_ids(self) -> int: ...

    @property
    def id_columns(self) -> slice: ...


def encode_text_ids(ids: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """Return one valid id, or n of them, as concatenated UTF-8 bytes with (n + 1,) offsets.

    The result is None if every id is an integer that is its own tag.
    """
    if isinstance(ids, str) or not hasattr(ids, "__len__"):
        ids = [ids]
    is_arrow = hasattr(ids, "to_pylist")
    if is_arrow and str(ids.type) in ("string", "large_string"):
        text, offsets = get_arrow_text_buffers(ids)
    else:
        if hasattr(ids, "__array__") or set(map(type, ids)) == {int}:
            numbers = np.asarray(ids)
            if numbers.dtype.kind in "iu" and -(2**63) < int(numbers.min()) <= int(numbers.max()) < 2**63:
                return None
        values = ids.to_pylist() if is_arrow else ids.tolist() if hasattr(ids, "tolist") else ids
        texts = list(map(encode_id, values))
        text, offsets = b"".join(texts), np.cumsum([0, *map(len, texts)])
    characters = np.frombuffer(text, np.uint8)
    characters.flags.writeable = False  # so that all sources share one compiled signature
    return characters, offsets.astype(np.int64)


@lean_kernel
def _copy_texts(text: np.ndarray, offsets: np.ndarray, tags: np.ndarray, target: np.ndarray) -> int:
    """Copy each text id whose tag is not 0 to its row of `target`. Return the first row that is too long, or -1."""
    for row in range(len(tags)):
        start, end = offsets[row], offsets[row + 1]
        if tags[row] and not parse_integer_tag(text, start, end):
            if end - start > target.shape[1]:
                return row
            for column in range(target.shape[1]):
                target[row, column] = text[start + column] if start + column < end else _PADDING
    return -1


def encode_id_words(ids: Any, tags: np.ndarray, settings: IdLayout) -> np.ndarray:
    """Return the (n, id_words) words for `settings.id_columns`, from `ids` and their (n,) `tags`.

    A row whose tag is 0 gets zeros.

    Raises:
        InvalidInputError: A text id is longer than `settings.store_ids` bytes.
    """
    words = np.zeros((len(tags), settings.store_ids // 8), U64)
    if settings.store_ids and tags.any() and (texts := encode_text_ids(ids)):
        text, offsets = texts
        if (row := _copy_texts(text, offsets, np.ascontiguousarray(tags), words.view(np.uint8))) >= 0:
            reason = describe_long_id(offsets[row + 1] - offsets[row], settings.store_ids)
            raise InvalidInputError(f"row {row}: {reason}")
    return words


def decode_ids(
    tags: np.ndarray, payloads: np.ndarray, settings: IdLayout, is_integer: np.ndarray | None = None
) -> np.ndarray | None:
    """Return the ids of a whole sample, from its (n,) `tags` and (n, payload_words) `payloads`.

    `is_integer` is the (n,) mask of the integer ids, if the caller knows it.
    """
    numbers, id_words = (tags ^ TAG_OFFSET).view(np.int64), payloads[:, settings.id_columns]
    is_text = id_words.any(axis=1)
    if is_integer is None:
        is_integer = (tags != 0) & ~is_text if settings.store_ids else _find_integer_ids(numbers)
    if is_integer.all():
        return numbers
    if not (is_integer.any() or is_text.any()):
        return None
    ids = np.full(len(tags), None)
    ids[is_integer] = numbers[is_integer]
    if is_text.any():
        texts = np.ascontiguousarray(id_words[is_text]).view(f"V{settings.store_ids}")[:, 0].tolist()
        ids[is_text] = [_decode_text(text.rstrip(b"\xff")) for text in texts]
    return ids


def _decode_text(text: bytes) -> str:
    try:
        return text.decode("utf-8", "surrogatepass")
    except UnicodeDecodeError:  # only a crafted sketch file holds such bytes
        return text.decode(errors="replace")


def _find_integer_ids(numbers: np.ndarray) -> np.ndarray:
    """Return the mask of the (n,) `numbers`, which are tags read as integers, that are not hashes of text.

    Hashes are uniform over all tags, so a large integer cannot be distinguished from one. The limit is divided by the
    number of possible hashes, so that one passes for an integer in at most one of 2^20 samples.
    """
    has_id, magnitudes = numbers != np.iinfo(np.int64).min, np.abs(numbers)
    max_hash_count = 1 + np.count_nonzero(has_id & (magnitudes >= MAX_UNSTORED_ID))
    return np.asarray(has_id & (magnitudes < MAX_UNSTORED_ID // max_hash_count))


def list_ids(ids: np.ndarray | None, count: int) -> list[int | str | None]:
    """Return an array of `count` ids as a list for JSON, in which "?" replaces a lone surrogate."""
    values = [None] * count if ids is None else ids.tolist()
    return [value.encode(errors="replace").decode() if type(value) is str else value for value in values]


def stack_ids(ids: Sequence[int | str | None]) -> np.ndarray | None:
    """Return decoded `ids`, such as those of a record, as an array of ids."""
    if all(type(value) is int and abs(value) < 2**63 for value in ids):
        return np.array(ids, np.int64)
    return None if all(value is None for value in ids) else np.array(ids, object)
