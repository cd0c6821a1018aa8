"""The partition of each row of an Arrow frame.

All events of one id must share a partition, whichever client writes them, so that a deletion is read after its
insertion. The hash is vectorised, and is equal for an integer and its decimal text, which are the same id.
"""

import numpy as np
import pyarrow as pa

# The digits of the largest 64-bit integer. Only this many trailing bytes of a text id are hashed.
MAX_HASHED_BYTES = 20

_DIGIT_VALUES = np.arange(256, dtype=np.uint64)
_DIGIT_VALUES[ord("0") : ord("9") + 1] = np.arange(10)
_DIGIT_VALUES[ord("-")] = 0
_GOLDEN_RATIO_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def assign_partitions(ids: pa.Array, partition_count: int, default_partition: int) -> np.ndarray:
    """Return the (n,) partitions of n integer or text `ids`. A null id gets `default_partition`."""
    if pa.types.is_integer(ids.type):
        keys = np.abs(ids.fill_null(0).to_numpy().astype(np.uint64 if ids.type == pa.uint64() else np.int64))
    else:
        keys = _parse_as_digits(ids.cast(pa.large_string()).fill_null(""))
    hashes = (keys.view(np.uint64) * _GOLDEN_RATIO_MULTIPLIER) >> np.uint64(32)
    partitions = (hashes * np.uint64(partition_count)) >> np.uint64(32)
    if ids.null_count:
        partitions[np.asarray(ids.is_null())] = default_partition
    return partitions.astype(np.min_scalar_type(partition_count))  # NumPy radix-sorts narrow integers


def _parse_as_digits(texts: pa.Array) -> np.ndarray:
    """Read each text as a base-10 number modulo 2^64, in which a byte that is no digit has its own value."""
    _, offset_buffer, data_buffer = texts.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[texts.offset : texts.offset + len(texts) + 1]
    data = np.frombuffer(data_buffer or b"", np.uint8)
    ends, lengths = offsets[1:], np.diff(offsets)
    keys = np.zeros(len(texts), np.uint64)
    for distance in range(min(MAX_HASHED_BYTES, lengths.max(initial=0)), 0, -1):
        keys *= np.uint64(10)
        keys += _DIGIT_VALUES.take(data.take(ends - distance, mode="clip")) * (lengths >= distance)
    return keys
