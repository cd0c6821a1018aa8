"""The state of one key, its *entry*: a block while that is smaller than a `Sketch`, and a `Sketch` above that."""

from dataclasses import asdict, replace

import numpy as np

from sketches.coresets.coreset import Coreset
from sketches.dynamic import items
from sketches.dynamic.encoding import decode_coordinates, decode_groups, decode_weights
from sketches.dynamic.settings import Settings, estimate_memory_bytes
from sketches.ids import decode_ids
from sketches.keyed import blocks
from sketches.keyed.blocks import KeyedRows
from sketches.sketch import Sketch

type Entry = bytes | Sketch


class EntryCodec:
    """Converts between the two kinds of entry for one set of settings, whose column names it ignores."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings = replace(settings, columns=None)
        self.weight_word = settings.point_words if settings.weighted else None
        # With at most this many items, every stratum of a Sketch decodes completely.
        self.max_exact_rows = settings.max_list_length
        self.max_block_rows = 2 * self.max_exact_rows
        while estimate_memory_bytes(settings, self.max_block_rows) > (
            8 * (1 + settings.payload_words) * self.max_block_rows
        ):
            self.max_block_rows *= 2

    def add_rows(self, old_blocks: list[bytes], rows: KeyedRows) -> list[bytes]:
        """Return each of `old_blocks` plus the `rows` of its key."""
        return blocks.add_rows(old_blocks, rows, self.weight_word)

    def build_sketch(self, entry: Entry) -> Sketch:
        """Return a new `Sketch` with the contents of `entry`."""
        if isinstance(entry, Sketch):
            return entry.copy()
        sketch = Sketch(**asdict(self.settings))
        sketch.update_encoded(
            *blocks.split_lanes(blocks.unpack_blocks([entry], self.settings.payload_words).rows)
        )
        sketch.count = blocks.get_net_count(entry)  # includes rows of weight 0, which a block omits
        return sketch

    def select_representation(self, entry: Entry) -> Entry:
        """Return `entry`, or the same contents as the other kind if they have grown or shrunk enough."""
        if isinstance(entry, bytes):
            return self.build_sketch(entry) if blocks.get_row_count(entry) > self.max_block_rows else entry
        if abs(entry.count) > self.max_exact_rows:
            return entry
        if self.settings.method != "strata":  # cells cannot be decoded into items
            return b"" if not entry.count and entry == self.build_sketch(b"") else entry
        if (decoded := entry.decode_items()) is None:
            return entry
        rows = decoded[:, [items.COUNT, *range(items.TAG, items.PAYLOAD + self.settings.payload_words)]]
        keyed_rows = KeyedRows(np.ascontiguousarray(rows), np.array([0, len(rows)]), np.array([entry.count]))
        return self.add_rows([b""], keyed_rows)[0]

    def build_coreset(self, entry: Entry, columns: tuple[str, ...] | None) -> Coreset:
        """Return a coreset of `entry`, whose coordinates are named `columns`."""
        settings = self.settings
        if isinstance(entry, Sketch) or not self.is_exact(entry):
            coreset = (entry if isinstance(entry, Sketch) else self.build_sketch(entry)).coreset()
            coreset.columns = columns
            return coreset
        words, tags, counts = blocks.view_block(entry, settings.payload_words)
        weights = decode_weights(words, settings) if settings.weighted else None
        unmatched_deletes, repeated_items, projection = 0, 0, settings.space.projection
        if counts is not None:
            is_live = counts > 0
            unmatched_deletes = int(-counts[~is_live].sum())
            repeated_items = 0 if tags is None else int((counts[is_live & (tags != 0)] - 1).sum())
            words, weights = words[is_live], (counts * decode_weights(words, settings))[is_live]
            tags = None if tags is None else tags[is_live]
        points = decode_coordinates(words, settings)
        return Coreset(
            projection.lift(points) if projection else points,
            weights,
            metric=settings.metric,
            scale=settings.scale,
            projection=projection,
            groups=decode_groups(words, settings),
            columns=columns,
            max_k=settings.max_k,
            exact=True,
            ids=None if tags is None else decode_ids(tags, words, settings),
            unmatched_deletes=unmatched_deletes,
            repeated_items=repeated_items,
        )

    def is_exact(self, block: bytes) -> bool:
        """Return whether the coreset of `block` is its rows."""
        return self.settings.method == "strata" and blocks.get_row_count(block) <= self.max_exact_rows
