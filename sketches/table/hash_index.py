"""A chained hash table from each live key to the position of its latest record, in about 35 bytes per key.

The key of a record is its first two words; see `sketches.table.keys`.
"""

import secrets
from typing import Any, NamedTuple

import numpy as np

from sketches.errors import InvalidInputError
from sketches.hashing import U64, mix_bits
from sketches.jit import lean_inlined, lean_kernel

ABSENT = -1
DELETED = U64(1)  # a flag in a record's second word
MAX_IDS = 10**9  # so that the log's length fits in 32 bits

# Entry 0 ends every chain. Its `next` starts the free list, and its `position` counts the entries ever used.
_ENTRY = np.dtype([("tag", U64), ("check", U64), ("position", np.int64), ("next", np.uint32)])
_PREFETCH_ROWS = 256  # rows whose chains are fetched together, so that their cache misses overlap


class IndexedRecords(NamedTuple):
    """The result of `HashIndex.insert_records`."""

    previous_positions: np.ndarray  # (n,) the positions that the records supersede, or ABSENT
    entries: np.ndarray  # (n,) a number that the key keeps until it is deleted; 0 if an absent key is deleted


class _HashChains(NamedTuple):
    heads: np.ndarray
    entries: np.ndarray
    salt: np.uint64  # random, so that no choice of ids produces one long chain


@lean_inlined
def _compute_bucket(chains: _HashChains, tag: Any, check: Any) -> Any:
    return mix_bits(mix_bits(tag ^ chains.salt) + check) & U64(len(chains.heads) - 1)


@lean_inlined
def _search_chain(chains: _HashChains, bucket: Any, tag: Any, check: Any) -> tuple[Any, Any]:
    """Return the index of the key's entry and of its predecessor in the chain. Each is 0 if there is none."""
    previous_index, index = np.uint32(0), chains.heads[bucket]
    while index and (chains.entries[index]["tag"] != tag or chains.entries[index]["check"] != check):
        previous_index, index = index, chains.entries[index]["next"]
    return index, previous_index


@lean_inlined
def _prefetch_chains(chains: _HashChains, records: np.ndarray, start: int, scratch: np.ndarray) -> None:
    end = min(start + _PREFETCH_ROWS, len(records))
    for row in range(start, end):
        scratch[row] = _compute_bucket(chains, records[row, 0], records[row, 1] & ~DELETED)
    for row in range(start, end):
        scratch[row] = chains.heads[scratch[row]]
    for row in range(start, end):
        scratch[row] = chains.entries[chains.entries[scratch[row]]["next"]]["next"]


@lean_kernel
def _find_positions(chains: _HashChains, records: np.ndarray, positions: np.ndarray) -> None:
    for row in range(len(records)):
        if row % _PREFETCH_ROWS == 0:
            _prefetch_chains(chains, records, row, positions)
        tag, check = records[row, 0], records[row, 1] & ~DELETED
        index, _ = _search_chain(chains, _compute_bucket(chains, tag, check), tag, check)
        positions[row] = chains.entries[index]["position"] if index else ABSENT


@lean_kernel
def _match_tags(entries: np.ndarray, sorted_tags: np.ndarray, positions: np.ndarray) -> None:
    """Replace ABSENT in `positions` by the position of a live entry with that tag, using each entry once."""
    for index in range(1, entries[0]["position"] + 1):
        tag, row, remaining = entries[index]["tag"], 0, len(sorted_tags)
        while remaining > 1:  # a binary search without branches, for the last smaller tag
            half = remaining // 2
            row, remaining = row + half * (sorted_tags[row + half] < tag), remaining - half
        while row < len(sorted_tags) and sorted_tags[row] <= tag:
            if sorted_tags[row] == tag and positions[row] == ABSENT:
                positions[row] = entries[index]["position"]  # ABSENT in a free entry
                break
            row += 1


@lean_inlined
def _allocate_entry(entries: np.ndarray) -> Any:
    header = entries[0]
    index = header["next"]
    if index:
        header["next"] = entries[index]["next"]
        return index
    header["position"] += 1
    return np.uint32(header["position"])


@lean_kernel
def _insert_records(
    chains: _HashChains,
    records: np.ndarray,
    first: int,
    requires_previous: np.ndarray,
    previous_positions: np.ndarray,
    entry_indices: np.ndarray,
) -> int:
    heads, entries, count_change = chains.heads, chains.entries, 0
    for row in range(len(records)):
        if row % _PREFETCH_ROWS == 0:
            _prefetch_chains(chains, records, row, previous_positions)
        tag, check = records[row, 0], records[row, 1] & ~DELETED
        bucket = _compute_bucket(chains, tag, check)
        index, previous_index = _search_chain(chains, bucket, tag, check)
        previous_positions[row] = entries[index]["position"] if index else ABSENT
        if requires_previous[row] and not index:
            records[row, 1] |= DELETED
        if not records[row, 1] & DELETED:
            if not index:
                index = _allocate_entry(entries)
                entries[index]["tag"], entries[index]["check"], entries[index]["next"] = (
                    tag,
                    check,
                    heads[bucket],
                )
                heads[bucket] = index
                count_change += 1
            entries[index]["position"] = first + row
        elif index:
            if previous_index:
                entries[previous_index]["next"] = entries[index]["next"]
            else:
                heads[bucket] = entries[index]["next"]
            entries[index]["position"], entries[index]["next"] = ABSENT, entries[0]["next"]
            entries[0]["next"] = index
            count_change -= 1
        entry_indices[row] = index
    return count_change


@lean_kernel
def _rebuild_chains(chains: _HashChains) -> None:
    for index in range(1, chains.entries[0]["position"] + 1):
        entry = chains.entries[index]
        if entry["position"] != ABSENT:
            bucket = _compute_bucket(chains, entry["tag"], entry["check"])
            entry["next"] = chains.heads[bucket]
            chains.heads[bucket] = index


class HashIndex:
    """The positions of the live keys. `count` is their number."""

    def __init__(self) -> None:
        self.count = 0
        self._chains = _HashChains(np.zeros(1, np.uint32), np.zeros(1, _ENTRY), U64(secrets.randbits(64)))

    def find_positions(self, records: np.ndarray) -> np.ndarray:
        """Return the (n,) positions of the keys of (n, width) `records`, with ABSENT for an unknown key."""
        positions = np.empty(len(records), np.int64)
        _find_positions(self._chains, records, positions)
        return positions

    def find_tag_positions(self, tags: np.ndarray) -> np.ndarray:
        """Return the (n,) positions of distinct keys that have these `tags`. This scans all entries."""
        order, positions = tags.argsort(), np.full(len(tags), ABSENT)
        _match_tags(self._chains.entries, tags[order], positions)
        positions[order] = positions.copy()
        return positions

    def insert_records(
        self, records: np.ndarray, first: int, requires_previous: np.ndarray | None = None
    ) -> IndexedRecords:
        """Apply records in order.

        Args:
            records: (n, width) records.
            first: The position of the first record.
            requires_previous: (n,) booleans. Such a record is marked as deleted if it supersedes none.

        Raises:
            InvalidInputError: The index would exceed `MAX_IDS`.
        """
        self._reserve_capacity(self.count + len(records))
        result = IndexedRecords(np.empty(len(records), np.int64), np.empty(len(records), np.int64))
        requires_previous = np.zeros(len(records), bool) if requires_previous is None else requires_previous
        self.count += _insert_records(self._chains, records, first, requires_previous, *result)
        return result

    def _reserve_capacity(self, count: int) -> None:
        if count > MAX_IDS:
            raise InvalidInputError(
                f"a table holds at most {MAX_IDS:,} ids: distribute them over several tables"
            )
        if count >= len(self._chains.entries):
            # Resize in place, so that the old and the new array never occupy memory together.
            self._chains.entries.resize(count + count // 8 + 1, refcheck=False)
        if count > len(self._chains.heads):
            self._chains = self._chains._replace(heads=np.zeros(1 << count.bit_length(), np.uint32))
            _rebuild_chains(self._chains)
