"""Blocks: the immutable, canonical list of one key's items, and the kernels that update many blocks in one call.

A *row* is an item as 64-bit lanes: count (signed) | tag | payload. A block is a `bytes` object of 64-bit words:

    insertions minus deletions | 4 * n + 2 * has_tags + has_counts | n rows, sorted by tag and then by payload

The count lane is omitted if every count is 1, and the tag lane if every tag is 0, so a block is as small as the
points and ids themselves. No two rows have the same tag and payload, and no row has a count or a weight of 0.
A key without rows and with a net count of 0 has the empty block.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sketches.hashing import U64
from sketches.jit import lean_inlined, lean_kernel

COUNT, TAG, PAYLOAD = range(3)
HEADER_WORDS = 2
_CHUNK_BYTES = 1 << 19  # the blocks of one kernel call, with their copies, fit in the CPU cache


class KeyedRows(NamedTuple):
    """The rows of m keys."""

    rows: np.ndarray  # (n, 2 + payload_words) uint64
    offsets: np.ndarray  # (m + 1,) the rows of key i are rows[offsets[i] : offsets[i + 1]]
    net_counts: np.ndarray  # (m,) insertions minus deletions, including those of weight 0

    def slice_keys(self, keys: slice) -> KeyedRows:
        """Return a view of the keys in a slice with explicit bounds."""
        offsets = self.offsets[keys.start : keys.stop + 1]
        return KeyedRows(self.rows[offsets[0] : offsets[-1]], offsets - offsets[0], self.net_counts[keys])


def split_lanes(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return views of the payloads, tags and counts of `rows`."""
    return rows[:, PAYLOAD:], rows[:, TAG], rows[:, COUNT].view(np.int64)


def get_net_count(block: bytes) -> int:
    """Return the insertions minus deletions of `block`."""
    return int.from_bytes(block[:8], "little", signed=True)


def get_row_count(block: bytes) -> int:
    """Return the number of rows in `block`."""
    return int.from_bytes(block[8:16], "little") >> 2


def view_block(block: bytes, payload_words: int) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
    """Return views of the payloads, tags and counts of `block`, with None for an omitted lane."""
    flags = block[8] if block else 0
    has_counts, has_tags = flags & 1, flags >> 1 & 1
    rows = np.frombuffer(block, U64)[HEADER_WORDS:].reshape(-1, has_counts + has_tags + payload_words)
    tags, counts = (
        rows[:, has_counts] if has_tags else None,
        rows[:, 0].view(np.int64) if has_counts else None,
    )
    return rows[:, has_counts + has_tags :], tags, counts


def get_lengths(buffers: Sequence[bytes]) -> np.ndarray:
    """Return the length of each of `buffers`."""
    return np.fromiter(map(len, buffers), np.int64, len(buffers))


def compute_offsets(lengths: np.ndarray) -> np.ndarray:
    """Return the (m + 1,) boundaries of m consecutive ranges with these `lengths`."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def split_buffer(buffer: np.ndarray, byte_offsets: np.ndarray) -> list[bytes]:
    """Return a copy of each range of the one-dimensional `buffer` between consecutive `byte_offsets`."""
    view, bounds = buffer.data.cast("B"), byte_offsets.tolist()
    return list(map(bytes, map(view.__getitem__, map(slice, bounds[:-1], bounds[1:], strict=True))))


def iterate_chunks(byte_counts: np.ndarray) -> Iterator[slice]:
    """Yield consecutive slices of keys, such that each slice's `byte_counts` suit one kernel call."""
    chunk_numbers = np.cumsum(byte_counts) // _CHUNK_BYTES
    starts = np.flatnonzero(np.diff(chunk_numbers, prepend=-1)).tolist()
    yield from map(slice, starts, [*starts[1:], len(byte_counts)], strict=False)


@lean_kernel
def scatter_rows(
    words: np.ndarray, tags: np.ndarray, counts: np.ndarray, key_indices: np.ndarray, cursors: np.ndarray,
    net_counts: np.ndarray, rows: np.ndarray,
) -> None:  # fmt: skip
    """Write each item to the index of `rows` that its key's cursor holds, and advance that cursor."""
    for item in range(len(words)):
        key = U64(key_indices[item])
        row = U64(cursors[key])
        cursors[key] += 1
        net_counts[key] += counts[item]
        rows[row, COUNT], rows[row, TAG] = counts[item], tags[item]
        for word in range(words.shape[1]):
            rows[row, U64(PAYLOAD + word)] = words[item, word]


@lean_inlined
def _unpack_block(words: np.ndarray, start: int, rows: np.ndarray, first_row: int) -> None:
    flags, position = words[start + 1], U64(start + HEADER_WORDS)
    has_counts, has_tags = flags & U64(1), (flags >> U64(1)) & U64(1)
    for index in range(first_row, first_row + np.int64(flags >> U64(2))):
        row = U64(index)
        rows[row, COUNT] = words[position] if has_counts else U64(1)
        position += has_counts
        rows[row, TAG] = words[position] if has_tags else U64(0)
        position += has_tags
        for lane in range(PAYLOAD, rows.shape[1]):
            rows[row, U64(lane)] = words[position]
            position += U64(1)


@lean_kernel
def _unpack_blocks(words: np.ndarray, starts: np.ndarray, rows: np.ndarray, offsets: np.ndarray) -> None:
    for key in range(len(offsets) - 1):
        if offsets[key + 1] > offsets[key]:
            _unpack_block(words, starts[key], rows, offsets[key])


@lean_kernel
def _read_headers(
    words: np.ndarray, starts: np.ndarray, width: int, net_counts: np.ndarray, row_counts: np.ndarray
) -> bool:
    """Fill in each block's net count and row count. Return whether every header matches its block's length."""
    for key in range(len(row_counts)):
        start, length = starts[key], starts[key + 1] - starts[key]
        if length >= HEADER_WORDS:
            flags = words[start + 1]
            net_counts[key], row_counts[key] = words[start], flags >> U64(2)
            lane_count = width - PAYLOAD + np.int64((flags & U64(1)) + ((flags >> U64(1)) & U64(1)))
            if row_counts[key] > length or length != HEADER_WORDS + row_counts[key] * lane_count:
                return False
        elif length:
            return False
    return True


def unpack_blocks(blocks: Sequence[bytes], payload_words: int) -> KeyedRows:
    """Return the rows of `blocks`, in a new array.

    Raises:
        ValueError: A block's header does not match its length.
    """
    words, starts = np.frombuffer(b"".join(blocks), U64), compute_offsets(get_lengths(blocks) // 8)
    net_counts, row_counts = np.zeros((2, len(blocks)), np.int64)
    if not _read_headers(words, starts, PAYLOAD + payload_words, net_counts, row_counts):
        raise ValueError("a block's header does not match its length")
    offsets = compute_offsets(row_counts)
    rows = np.empty((offsets[-1], PAYLOAD + payload_words), U64)
    _unpack_blocks(words, starts, rows, offsets)
    return KeyedRows(rows, offsets, net_counts)


@lean_inlined
def _compare_rows(left: np.ndarray, i: np.uint64, right: np.ndarray, j: np.uint64) -> int:
    """Return -1, 0 or 1 as `left[i]` sorts before, with or after `right[j]`. Counts are ignored."""
    lane = U64(TAG)
    while left[i, lane] == right[j, lane]:
        lane += U64(1)
        if lane == U64(left.shape[1]):
            return 0
    return 2 * (left[i, lane] > right[j, lane]) - 1


@lean_inlined
def _sort_rows(rows: np.ndarray, start: int, count: int, orders: np.ndarray) -> int:
    """Merge-sort the indices of `count` rows from `start`. Return the row of `orders` that holds the result."""
    is_sorted, source, run_length = True, 0, 1
    for index in range(count):
        orders[0, index] = start + index
        if is_sorted and index:
            is_sorted = _compare_rows(rows, U64(start + index - 1), rows, U64(start + index)) <= 0
    while run_length < count and not is_sorted:
        for first in range(0, count, 2 * run_length):
            middle, end = min(first + run_length, count), min(first + 2 * run_length, count)
            left, right = first, middle
            for target in range(first, end):
                if left < middle and right < end:
                    i, j = orders[U64(source), U64(left)], orders[U64(source), U64(right)]
                    takes_left = _compare_rows(rows, i, rows, j) <= 0
                else:
                    takes_left = left < middle
                orders[U64(1 - source), U64(target)] = orders[U64(source), U64(left if takes_left else right)]
                left, right = left + takes_left, right + 1 - takes_left
        source, run_length = 1 - source, 2 * run_length
    return source


@lean_inlined
def _write_row(
    rows: np.ndarray, row: np.uint64, count: np.uint64, out: np.ndarray, position: np.uint64
) -> None:
    out[position] = count
    for lane in range(TAG, rows.shape[1]):
        out[position + U64(lane)] = rows[row, U64(lane)]


@lean_inlined
def _pack_block(out: np.ndarray, start: int, row_count: int, width: int, net_count: int) -> int | np.int64:
    """Write the header at `start`, drop the redundant lanes of the full rows after it, and return the end."""
    if not row_count and not net_count:
        return start
    first, has_counts = start + HEADER_WORDS, False
    has_tags = row_count > 0 and out[first + (row_count - 1) * width + TAG] != 0
    for row in range(row_count):
        has_counts |= out[U64(first + row * width)] != U64(1)
    out[start], out[start + 1] = net_count, 4 * row_count + 2 * has_tags + has_counts
    position = U64(first)
    for row in range(row_count):
        source = U64(first + row * width)
        out[position] = out[source]
        position += U64(has_counts)
        out[position] = out[source + U64(TAG)]
        position += U64(has_tags)
        for lane in range(PAYLOAD, width):
            out[position] = out[source + U64(lane)]
            position += U64(1)
    return np.int64(position)


@lean_kernel
def _merge_rows(
    old: KeyedRows, new: KeyedRows, weight_lane: int, orders: np.ndarray, out: np.ndarray, starts: np.ndarray
) -> None:
    """Write the block of each key's sorted `old` rows plus its unsorted `new` rows, and its end to `starts`."""
    old_rows, new_rows, width = old.rows, new.rows, new.rows.shape[1]
    for key in range(len(starts) - 1):
        new_count = new.offsets[key + 1] - new.offsets[key]
        order = _sort_rows(new_rows, new.offsets[key], new_count, orders)
        old_row, old_end = U64(old.offsets[key]), U64(old.offsets[key + 1])
        position, index = U64(starts[key] + HEADER_WORDS), 0
        while index < new_count:
            row, count = orders[order, index], U64(0)
            while index < new_count and _compare_rows(new_rows, orders[order, index], new_rows, row) == 0:
                count += new_rows[orders[order, index], COUNT]
                index += 1
            while old_row < old_end:
                comparison = _compare_rows(old_rows, old_row, new_rows, row)
                if comparison > 0:
                    break
                if comparison:
                    _write_row(old_rows, old_row, old_rows[old_row, COUNT], out, position)
                    position += U64(width)
                else:
                    count += old_rows[old_row, COUNT]
                old_row += U64(1)
            if count and (weight_lane < 0 or new_rows[row, weight_lane]):
                _write_row(new_rows, row, count, out, position)
                position += U64(width)
        while old_row < old_end:
            _write_row(old_rows, old_row, old_rows[old_row, COUNT], out, position)
            old_row, position = old_row + U64(1), position + U64(width)
        row_count = (np.int64(position) - starts[key] - HEADER_WORDS) // width
        starts[key + 1] = _pack_block(
            out, starts[key], row_count, width, old.net_counts[key] + new.net_counts[key]
        )


def add_rows(blocks: Sequence[bytes], new: KeyedRows, weight_word: int | None) -> list[bytes]:
    """Return each of `blocks` plus its key's `new` rows. `weight_word` is the weight's index in a payload."""
    width, results = new.rows.shape[1], []
    weight_lane = -1 if weight_word is None else PAYLOAD + weight_word
    for keys in iterate_chunks(get_lengths(blocks) + 8 * width * np.diff(new.offsets)):
        old, added = unpack_blocks(blocks[keys], width - PAYLOAD), new.slice_keys(keys)
        starts = np.zeros(len(old.offsets), np.int64)
        out = np.empty(old.rows.size + added.rows.size + HEADER_WORDS * len(starts), U64)
        _merge_rows(old, added, weight_lane, np.empty((2, len(added.rows)), U64), out, starts)
        results += split_buffer(out, 8 * starts)
    return results
