"""Fuzz targets for the stored formats. Checksums are repaired, so that mutations get past them."""

import contextlib
import functools
import hashlib
import io
import struct
import tempfile
import zlib
from pathlib import Path

import mmh3
import msgspec
import numpy as np

from sketches import KeyedSketch, Sketch
from streamproc import checkpoint
from streamproc.admin.backup_format import BackupReader
from streamproc.errors import UserError
from streamproc.files.state_file import load_state
from streamproc.pipeline.persistence.changelog_format import (
    ChangelogManifest,
    CorruptChangelogError,
    assemble_blocks,
    decode_manifest,
)
from streamproc.saved_clusterings import load_clusterings

SAMPLES = Path(__file__).parents[2] / "tests/formats/samples"
CLUSTERING_SAMPLE = SAMPLES / "clustering-1.npz"
CHECKPOINT_HEADER = checkpoint.CheckpointHeader(
    checkpoint.StreamIdentity("f", 2, "cluster", "topic"), 1, {1: 5, 3: 9}, 2
)


def fuzz_checkpoint(data):
    with contextlib.suppress(UserError):
        checkpoint.decode_checkpoint(data[:10] + struct.pack("<I", zlib.crc32(data[14:])) + data[14:])


def generate_checkpoint_seeds():
    yield checkpoint.encode_checkpoint(checkpoint.Checkpoint(CHECKPOINT_HEADER, b"sketch"))


def fuzz_clustering(data):
    """Load `data` as a file from `Clustering.save`, or if it is JSON, as the header of the frozen one."""
    with tempfile.NamedTemporaryFile() as file, contextlib.suppress(UserError):
        if data.startswith(b"{"):
            np.savez(file, **{**np.load(CLUSTERING_SAMPLE), "clustering": np.frombuffer(data, np.uint8)})
        else:
            file.write(data)
        file.flush()
        load_clusterings(file.name)


def generate_clustering_seeds():
    yield CLUSTERING_SAMPLE.read_bytes()
    yield np.load(CLUSTERING_SAMPLE)["clustering"].tobytes()


def build_sketch_bytes(n, **options):
    sketch = Sketch(2, max_k=10, **options)
    sketch.insert(np.random.default_rng(0).integers(100, size=(n, 2)))
    return sketch.to_bytes()[:-16]


def create_sketch_fuzzer(*methods):
    """Return a fuzz target for sketch files, and its seeds.

    A file with hash tables is too long to mutate well, so input without the magic bytes lists edits to one.
    """
    get_large_file = functools.cache(lambda method: build_sketch_bytes(12_000, delta=100, method=method))

    def fuzz_sketch_file(data):
        body = bytearray(data)
        if not data.startswith(b"SP"):
            body = bytearray(get_large_file(methods[sum(data[:1]) % len(methods)]))
            for offset, shift, value in struct.iter_unpack("<IBB", data[: len(data) // 6 * 6]):
                body[offset % len(body) >> shift % 16] = value
        body[10:18] = struct.pack("<Q", max(len(body), 18) + 16)
        with contextlib.suppress(ValueError):
            sketch = Sketch.from_bytes(bytes(body) + mmh3.mmh3_x64_128_digest(body))
            coreset = sketch.coreset()
            assert np.isfinite(coreset.weights).all() and np.isfinite(coreset.points).all()

    def generate_seeds():
        for number, method in enumerate(methods):
            yield build_sketch_bytes(3, method=method)
            yield build_sketch_bytes(5, delta=100, method=method)
            yield build_sketch_bytes(
                2, dtype="float16", origin=[1, 2] if method == "strata" else None, method=method
            )
            yield bytes([number, *range(59)])

    return fuzz_sketch_file, generate_seeds


def fuzz_keyed_sketch(data):
    body = bytearray(data)
    body[10:18] = struct.pack("<Q", max(len(body), 18) + 16)
    with contextlib.suppress(ValueError):
        keyed = KeyedSketch.from_bytes(bytes(body) + mmh3.mmh3_x64_128_digest(body))
        assert all(np.isfinite(keyed[key].coreset().points).all() for key in keyed)


def generate_keyed_sketch_seeds():
    for options in ({}, {"dtype": "float32", "store_ids": True}):
        keyed = KeyedSketch(2, **options)
        keyed.insert([[1, 2], [3, 4], [5, 6]], ids=["a", "b", "c"], keys=["north", "south", "north"])
        yield keyed.to_bytes()[:-16]


def fuzz_backup(data):
    with contextlib.suppress(UserError):
        backup = BackupReader(io.BytesIO(data + hashlib.sha256(data).digest()), "backup")
        manifest = backup.manifest
        assert manifest.identity and manifest.count >= 0 and len(manifest.offsets) >= manifest.partition_count
        for ranges in (manifest.clusterings, *(shard.blocks for shard in manifest.shards)):
            list(backup.read_blocks(ranges))


def generate_backup_seeds():
    return (path.read_bytes()[:-32] for path in SAMPLES.glob("backup-1-*"))


def fuzz_delta_state(data):
    with tempfile.NamedTemporaryFile() as file, contextlib.suppress(UserError):
        file.write(data)
        file.flush()
        load_state(Path(file.name))


def fuzz_changelog(data):
    """The first line is a manifest, and each other line is a chunk's key and value."""
    first_line, *lines = data.split(b"\n")
    with contextlib.suppress(UserError, CorruptChangelogError):
        list(assemble_blocks((line.partition(b" ")[::2] for line in lines), decode_manifest(first_line)))


def generate_changelog_seeds():
    manifest = ChangelogManifest(1, CHECKPOINT_HEADER, "f", b"", 0, 2, 0, 2, None)
    yield msgspec.json.encode(manifest) + b"\nchunk/0 \0a\nchunk/1 \1b"


TARGETS = {
    "checkpoint": (fuzz_checkpoint, generate_checkpoint_seeds),
    "clustering": (fuzz_clustering, generate_clustering_seeds),
    "sketch": create_sketch_fuzzer("strata"),
    "cells": create_sketch_fuzzer("telescoping", "heavy-cells"),
    "keyed-sketch": (fuzz_keyed_sketch, generate_keyed_sketch_seeds),
    "backup": (fuzz_backup, generate_backup_seeds),
    "delta-state": (fuzz_delta_state, lambda: [(SAMPLES / "delta-state-1/state").read_bytes()]),
    "changelog": (fuzz_changelog, generate_changelog_seeds),
}
