"""The frozen sample of changelog format 1: the keys and values of a partition after two commits of a table."""

from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from sketches import Sketch
from streamproc.errors import UserError
from streamproc.pipeline.persistence.changelog_format import (
    CorruptChangelogError,
    assemble_blocks,
    decode_manifest,
    split_blocks,
)
from streamproc.pipeline.persistence.chunks import CHUNK_BYTES
from tests.worker.tables import CONFIG, apply_keyed, open_temporary_shard

SAMPLE = Path(__file__).parent / "samples" / "changelog-1.json"
RECORDS = [
    (key.encode(), value)
    for key, value in msgspec.json.decode(SAMPLE.read_bytes(), type=list[tuple[str, bytes]])
]
MANIFEST = decode_manifest(RECORDS[-1][1])


def test_sample_restores_points_offsets_and_text_ids():
    assert MANIFEST.record_fingerprint == CONFIG.compute_record_fingerprint()
    expected = Sketch(2)
    expected.insert([[4, 4], [3, 3]], ids=["moved", 7])
    with closing(open_temporary_shard()) as shard:
        shard.load_index(MANIFEST.index_metadata, assemble_blocks(RECORDS, MANIFEST))
        assert (shard.sketch, shard.offsets) == (expected, {0: 5})
        assert apply_keyed(shard, [b"moved"], [None]) == []
        assert len(shard.sketch) == 1


@pytest.mark.parametrize("missing_key", [b"chunk/0", b"chunk/1"])
def test_missing_chunk_is_detected(missing_key):
    with pytest.raises(CorruptChangelogError, match="chunk"):
        list(assemble_blocks([record for record in RECORDS if record[0] != missing_key], MANIFEST))


def test_blocks_of_any_size_are_reassembled():
    blocks = [bytes([size % 251]) * size for size in (1, CHUNK_BYTES, 2 * CHUNK_BYTES + 1)]
    manifest = msgspec.structs.replace(MANIFEST, first_chunk=9, end_chunk=14)
    assert list(assemble_blocks(split_blocks(blocks, 9), manifest)) == blocks


def test_newer_format_asks_for_an_upgrade():
    with pytest.raises(UserError, match=r"format 2.*upgrade"):
        decode_manifest(b'{"version": 2}')
