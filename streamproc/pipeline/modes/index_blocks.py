"""Format 1 of the blocks in which a table's index is exported to its changelog.

A block is a MessagePack array: the version, the records as little-endian 64-bit words, the distinct partition keys,
and for each record the index of its key as a little-endian int32, or -1. Without `key_by`, the last two are nil.
"""

import msgspec
import numpy as np
import pyarrow as pa

from sketches.table.stream_store import RecordBlock
from streamproc.errors import UserError

VERSION = 1
BLOCK_BYTES = 384 << 10  # of records


class _EncodedBlock(msgspec.Struct, array_like=True):
    version: int
    records: bytes
    key_names: list[str] | None = None
    key_indices: bytes | None = None


def encode_block(block: RecordBlock) -> bytes:
    """Return `block` in the stored format."""
    encoded = _EncodedBlock(VERSION, block.records.astype("<u8", copy=False).tobytes())
    if (keys := block.partition_keys) is not None:
        encoded.key_names = keys.dictionary.to_pylist()
        encoded.key_indices = keys.indices.fill_null(-1).to_numpy().astype("<i4").tobytes()
    return msgspec.msgpack.encode(encoded)


def decode_block(data: bytes, record_width: int) -> RecordBlock:
    """Parse the output of `encode_block`, whose records have `record_width` words.

    Raises:
        UserError: `data` is malformed, or has a newer format.
    """
    try:
        encoded = msgspec.msgpack.decode(data, type=_EncodedBlock)
        if encoded.version != VERSION:
            raise ValueError(f"it has format {encoded.version}, but this release reads format {VERSION}")
        records = np.frombuffer(encoded.records, "<u8").reshape(-1, record_width)
        if encoded.key_indices is None:
            return RecordBlock(records, None)
        indices = np.frombuffer(encoded.key_indices, "<i4")
        names = pa.array(encoded.key_names, pa.large_string())
        return RecordBlock(records, pa.DictionaryArray.from_arrays(indices, names, mask=indices < 0))
    except (msgspec.DecodeError, ValueError) as error:
        raise UserError(
            f"a block of the changelog cannot be read: {error}. Run the release of streamproc that wrote it"
        ) from None
