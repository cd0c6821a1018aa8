"""Size limits shared by the library, the configuration and the wire format.

This module imports nothing, so that clients can validate settings without loading NumPy or numba.
"""

MAX_DIM = 16_384
MAX_K = 65_536
MAX_DENSE_K = 4_096  # for constraints, reductions and cost curves, whose every step has n × k work
AUTO_MAX_K = 50  # the largest cluster count that k="auto" selects
MAX_KEYS = 200_000  # the number of keys above which an update of a KeyedSketch cannot create another
MAX_KEY_BYTES = 1_024  # the UTF-8 length of a key
DEFAULT_ID_BYTES, MIN_ID_BYTES, MAX_ID_BYTES = 64, 24, 2_048  # the minimum holds any 64-bit integer as text
# Without `store_ids`, integer ids are returned below this magnitude. One text in 2^20 has the tag of such an integer.
MAX_UNSTORED_ID = 2**43


def describe_long_id(byte_count: int, max_bytes: int) -> str:
    """Return the reason to reject an id of `byte_count` bytes in a sketch that stores `max_bytes`."""
    return (
        f"the id has {byte_count:,} bytes, but store_ids holds {max_bytes}: set store_ids to a larger number"
    )
