"""The keys of ids in a table: two words, the sketch's tag and a check word that distinguishes equal tags.

An integer is its own tag, so its check word is 0. The check word of a text is SipHash-2-4 under the index's secret,
so nobody can construct two ids with one key. Its lowest bit is left clear for the log's deletion flag.
"""

from typing import Any

import numpy as np

from sketches.errors import InvalidInputError
from sketches.hashing import U64, compute_tags, parse_integer_tag
from sketches.ids import encode_text_ids
from sketches.jit import lean_inlined, lean_kernel


@lean_inlined
def _rotate_left(word: Any, bits: int) -> Any:
    return (word << U64(bits)) | (word >> U64(64 - bits))


@lean_inlined
def _run_sip_rounds(a: Any, b: Any, c: Any, d: Any, count: int) -> tuple[Any, Any, Any, Any]:
    for _ in range(count):
        a, c = a + b, c + d
        b, d = _rotate_left(b, 13) ^ a, _rotate_left(d, 16) ^ c
        a, c = _rotate_left(a, 32) + d, c + b
        b, d = _rotate_left(b, 17) ^ c, _rotate_left(d, 21) ^ a
        c = _rotate_left(c, 32)
    return a, b, c, d


@lean_kernel
def compute_siphash(text: np.ndarray, start: int, end: int, secret: np.ndarray) -> np.uint64:
    """Return SipHash-2-4 of `text[start:end]` under the two uint64 words of `secret`."""
    a, b = secret[0] ^ U64(0x736F6D6570736575), secret[1] ^ U64(0x646F72616E646F6D)
    c, d = secret[0] ^ U64(0x6C7967656E657261), secret[1] ^ U64(0x7465646279746573)
    for first in range(start, end + 1, 8):
        word = U64(end - start) << U64(56) if first + 8 > end else U64(0)
        for index in range(first, min(first + 8, end)):
            word |= U64(text[index]) << U64(8 * (index - first))
        a, b, c, d = _run_sip_rounds(a, b, c, d ^ word, 2)
        a ^= word
    a, b, c, d = _run_sip_rounds(a, b, c ^ U64(0xFF), d, 4)
    return a ^ b ^ c ^ d


@lean_kernel
def _compute_check_words(text: np.ndarray, offsets: np.ndarray, secret: np.ndarray, keys: np.ndarray) -> None:
    for row in range(len(keys)):
        if not parse_integer_tag(text, offsets[row], offsets[row + 1]):
            keys[row, 1] = compute_siphash(text, offsets[row], offsets[row + 1], secret) << U64(2) | U64(2)


def compute_keys(ids: Any, secret: np.ndarray, count: int | None = None) -> np.ndarray:
    """Return the (n, 2) keys of one id or of n `ids`. `count`, if given, is the required n.

    Raises:
        InvalidInputError: An id is missing or invalid, or their number is not `count`.
    """
    if isinstance(ids, str) or not hasattr(ids, "__len__"):
        ids = [ids]
    tags = compute_tags(ids, len(ids) if count is None else count)
    if not tags.all():
        raise InvalidInputError(
            f"row {tags.argmin()}: the id is missing, and every point of a table needs one"
        )
    keys = np.zeros((len(tags), 2), U64)
    keys[:, 0] = tags
    if len(tags) and (texts := encode_text_ids(ids)):
        _compute_check_words(*texts, secret, keys)
    return keys
