"""The hash functions with which the default partitioners of Kafka's clients choose a key's partition."""

import zlib
from collections.abc import Callable, Sequence

import numpy as np

from sketches.jit import kernel

type KeyHash = Callable[[Sequence[bytes]], np.ndarray]


@kernel
def _compute_murmur2(data: np.ndarray, key_sizes: np.ndarray) -> np.ndarray:
    """Hash each of the keys that are concatenated in `data`."""
    hashes, key_start = np.empty(len(key_sizes), np.int64), 0
    multiplier, mask = 0x5BD1E995, 0xFFFFFFFF
    for row, size in enumerate(key_sizes):
        state = 0x9747B28C ^ size
        for word_start in range(key_start, key_start + size, 4):
            word, width = np.int64(0), min(4, key_start + size - word_start)
            for byte_index in range(width):
                word |= np.int64(data[word_start + byte_index]) << 8 * byte_index
            if width == 4:
                word = word * multiplier & mask
                state = (state * multiplier ^ (word ^ word >> 24) * multiplier) & mask
            else:
                state = (state ^ word) * multiplier & mask
        state = (state ^ state >> 13) * multiplier & mask
        hashes[row] = (state ^ state >> 15) & 0x7FFFFFFF
        key_start += size
    return hashes


def compute_murmur2(keys: Sequence[bytes]) -> np.ndarray:
    """Return the hashes of Java's default partitioner, as int64 of shape (len(keys),)."""
    key_sizes = np.fromiter(map(len, keys), np.int64, len(keys))
    return _compute_murmur2(np.frombuffer(b"".join(keys), np.uint8), key_sizes)


def compute_crc32(keys: Sequence[bytes]) -> np.ndarray:
    """Return the hashes of librdkafka's default partitioner, as int64 of shape (len(keys),)."""
    return np.fromiter(map(zlib.crc32, keys), np.int64, len(keys))


KEY_HASHES: dict[str, KeyHash] = {"murmur2": compute_murmur2, "crc32": compute_crc32}  # the names are stored
