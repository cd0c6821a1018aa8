"""The entries of all keys, and the redo log steps that change them. See `sketches.redo_log`."""

import weakref
from collections import deque
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import compress, repeat
from operator import not_
from typing import cast

import numpy as np

from sketches.dynamic.settings import Settings
from sketches.keyed import blocks
from sketches.keyed.blocks import KeyedRows
from sketches.keyed.buffer import UpdateBuffer
from sketches.keyed.entries import Entry, EntryCodec
from sketches.redo_log import Step, plan_assignment
from sketches.sketch import Sketch


class ChangedKeys:
    """A set of keys that a `KeyedState` adds to for as long as this object has other references."""

    def __init__(self) -> None:
        self.keys: set[str] = set()


class KeyedState:
    """A mapping from keys to non-empty entries. Each method that returns steps is a planning step."""

    def __init__(self, settings: Settings) -> None:
        self.codec = EntryCodec(settings)
        self.revisions: dict[str, int] = {}  # for each live key, the revision at which it last changed
        self.blocks: dict[str, bytes] = {}
        self.sketches: dict[str, Sketch] = {}
        self.block_bytes = 0
        self.observers: weakref.WeakSet[ChangedKeys] = weakref.WeakSet()

    def get_entries(self, keys: Iterable[str]) -> dict[str, Entry]:
        """Return the entry of each of `keys`, in their order, without copying it. An absent key's is empty."""
        keys = list(keys)
        entries: dict[str, Entry] = dict(zip(keys, map(self.blocks.get, keys, repeat(b"")), strict=True))
        return entries | {key: sketch for key, sketch in self.sketches.items() if key in entries}

    def copy_entries(self, keys: Iterable[str]) -> dict[str, Entry]:
        """Like `get_entries`, but later updates do not affect the result."""
        entries = self.get_entries(keys)
        return entries | {key: sketch.copy() for key, sketch in self.sketches.items() if key in entries}

    def apply_buffer(self, buffer: UpdateBuffer, revision: int) -> list[Step]:
        """Return the steps that add the rows of a non-empty `buffer`."""
        keys, grouped = buffer.group_rows(self.revisions)
        steps: list[Step] = []
        if large_keys := [key for key in self.sketches if key in buffer.key_indices]:
            is_small, row_counts = np.ones(len(keys), bool), np.diff(grouped.offsets)
            for key in large_keys:
                index, sketch = buffer.key_indices[key], self.sketches[key]
                rows, is_small[index] = grouped.slice_keys(slice(index, index + 1)).rows, False
                steps += [
                    partial(_update_sketch_once, sketch, sketch.revision, rows),
                    partial(self._store_sketch, key, sketch, revision),
                ]
            keys = list(compress(keys, is_small.tolist()))
            grouped = KeyedRows(
                grouped.rows.compress(np.repeat(is_small, row_counts), axis=0),
                blocks.compute_offsets(row_counts[is_small]),
                grouped.net_counts[is_small],
            )
        return [*steps, partial(self.store_entries, self._add_to_blocks(keys, grouped), revision)]

    def _store_sketch(self, key: str, sketch: Sketch, revision: int) -> list[Step]:
        return self.store_entries({key: self.codec.select_representation(sketch)}, revision)

    def _add_to_blocks(self, keys: list[str], rows: KeyedRows) -> dict[str, Entry]:
        codec = self.codec
        new_blocks = codec.add_rows(list(map(self.blocks.get, keys, repeat(b""))), rows)
        entries: dict[str, Entry] = dict(zip(keys, new_blocks, strict=True))
        may_be_large = (
            blocks.get_lengths(new_blocks) > 8 * codec.settings.payload_words * codec.max_block_rows
        )
        for index in np.flatnonzero(may_be_large).tolist():
            entries[keys[index]] = codec.select_representation(new_blocks[index])
        return entries

    def merge_entries(self, entries: Mapping[str, Entry], sign: int, revision: int) -> list[Step]:
        """Return the steps that add `sign` times `entries`, which the state takes ownership of."""
        codec, results, shared_blocks = self.codec, dict[str, Entry](), dict[str, bytes]()
        for key, entry in entries.items():
            if sign > 0 and key not in self.revisions:
                results[key] = entry
            elif isinstance(entry, Sketch) or key in self.sketches:
                total = codec.build_sketch(self.get_entries([key])[key])
                operand = entry if isinstance(entry, Sketch) else codec.build_sketch(entry)
                results[key] = codec.select_representation(
                    (total.__iadd__ if sign > 0 else total.__isub__)(operand)
                )
            elif sign < 0 and entry == self.blocks.get(key):
                results[key] = b""
            else:
                shared_blocks[key] = entry
        keys, operands = list(shared_blocks), list(shared_blocks.values())
        for chunk in blocks.iterate_chunks(blocks.get_lengths(operands)):
            rows = blocks.unpack_blocks(operands[chunk], codec.settings.payload_words)
            blocks.split_lanes(rows.rows)[2][:] *= sign
            results |= self._add_to_blocks(keys[chunk], rows._replace(net_counts=sign * rows.net_counts))
        return self.store_entries(results, revision)

    def store_entries(self, entries: Mapping[str, Entry], revision: int) -> list[Step]:
        """Return the steps that replace the entries of these keys. An empty block removes its key."""
        is_sketch = map(isinstance, entries.values(), repeat(Sketch))
        sketches = cast(dict[str, Sketch], dict(compress(entries.items(), is_sketch)))
        new_blocks = cast(dict[str, bytes], {**entries, **dict.fromkeys(sketches, b"")})
        old_bytes = sum(map(len, map(self.blocks.get, new_blocks, repeat(b""))))
        block_bytes = self.block_bytes - old_bytes + sum(map(len, new_blocks.values()))
        return [
            partial(self._write_entries, new_blocks, sketches, revision),
            plan_assignment(self, block_bytes=block_bytes),
        ]

    def _write_entries(
        self, new_blocks: dict[str, bytes], sketches: dict[str, Sketch], revision: int
    ) -> None:
        for observer in self.observers:
            observer.keys.update(new_blocks)
        self.blocks.update(new_blocks)
        self.revisions.update(dict.fromkeys(new_blocks, revision))
        empty_keys = list(compress(new_blocks, map(not_, new_blocks.values())))
        for mapping in (self.blocks, self.revisions):
            deque(map(mapping.__delitem__, empty_keys), maxlen=0)
        self.revisions.update(dict.fromkeys(sketches, revision))
        self.sketches = {key: old for key, old in self.sketches.items() if key not in new_blocks} | sketches


def count_points(entry: Entry) -> int:
    """Return the insertions minus deletions of `entry`."""
    return entry.count if isinstance(entry, Sketch) else blocks.get_net_count(entry)


def _update_sketch_once(sketch: Sketch, revision: int, rows: np.ndarray) -> None:
    """An idempotent step: `update_encoded` is atomic, and advances the revision."""
    if sketch.revision == revision:
        sketch.update_encoded(*blocks.split_lanes(rows))
