"""Decoding of a sketch's strata. A stratum gives the same result as a list and as tables."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sketches.dynamic.counters import CellCounters
from sketches.dynamic.encoding import decode_coordinates, decode_weights, find_row_errors
from sketches.dynamic.grid import BucketIndices, compute_bucket_indices
from sketches.dynamic.heavy_hitters import HeavyHitterCounters
from sketches.dynamic.items import HASH, get_item_width, get_payload_words
from sketches.dynamic.kset import KSet
from sketches.dynamic.peeling import PeelResult, peel_item_list, peel_kset
from sketches.dynamic.settings import PLAIN_ROWS, Settings
from sketches.dynamic.strata import StrataState
from sketches.errors import CorruptDataError
from sketches.hashing import U64

MAX_PLAIN_LOAD = 0.8  # items per bucket. The plain rows alone are almost always decodable below 0.818.


class DecodedStratum(NamedTuple):
    """A non-empty stratum and the items that can be recovered from it."""

    stratum: int
    peeled: PeelResult
    tables: tuple[KSet, HeavyHitterCounters] | None = None
    # All items of a stratum that has no tables and was not completely decoded, with their indices.
    listed_items: tuple[np.ndarray, BucketIndices] | None = None

    def build_kset(self, settings: Settings) -> KSet:
        """Return the K-set of a stratum that was not completely decoded. The caller must not modify it."""
        if self.tables:
            return self.tables[0]
        assert self.listed_items
        kset = KSet(settings)
        kset.add_items(*self.listed_items)
        return kset

    def build_heavy_hitter_counters(self, settings: Settings) -> HeavyHitterCounters:
        """Return the counters of a stratum that was not completely decoded. The caller must not modify them."""
        if self.tables:
            return self.tables[1]
        assert self.listed_items
        counters = HeavyHitterCounters(settings)
        counters.add_items(self.listed_items[0])
        return counters


def decode_strata(state: StrataState) -> Iterator[DecodedStratum]:
    """Peel each non-empty stratum, in ascending order. The results are valid until `state` is updated.

    Raises:
        CorruptDataError: A K-set is not a sum of valid items.
    """
    settings = state.settings
    state.merge_lists()
    item_lists = {
        number: stratum.item_lists[0]
        for number, stratum in sorted(state.strata.items())
        if not stratum.tables and stratum.length
    }
    decodable_strata = _find_plainly_decodable_strata(item_lists, settings)
    for number, stratum in sorted(state.strata.items()):
        if number in decodable_strata:
            yield DecodedStratum(number, PeelResult(item_lists[number]))
        elif number in item_lists:
            items = item_lists[number]
            indices = compute_bucket_indices(items, settings)
            peeled = peel_item_list(items, indices, settings)
            yield DecodedStratum(number, peeled, None, None if peeled.is_complete else (items, indices))
        elif stratum.tables and stratum.tables[0].allocated_mask:
            peeled = peel_kset(stratum.tables[0])
            validate_stored_points(get_payload_words(peeled.items, settings), settings)
            yield DecodedStratum(number, peeled, stratum.tables)


def validate_stored_points(words: np.ndarray, settings: Settings) -> None:
    """Raise `CorruptDataError` unless each of the (n, payload_words) payloads has a valid point and weight."""
    if errors := find_row_errors(
        decode_coordinates(words, settings), settings, 1, weights=decode_weights(words, settings)
    ):
        raise CorruptDataError(f"in a point, {errors.popitem()[1]}")


def count_saturated_strata(state: StrataState, strata: Sequence[DecodedStratum]) -> CellCounters:
    """Return new cell counters for the items of those `strata` of `state` that were not completely decoded."""
    counters = state.cell_counters.copy()
    for _, peeled, tables, listed_items in strata:
        if listed_items:
            counters.add_items(*listed_items)
        elif tables and peeled.is_complete:
            counters.add_items(peeled.items, compute_bucket_indices(peeled.items, state.settings), -1)
    return counters


def _find_plainly_decodable_strata(item_lists: dict[int, np.ndarray], settings: Settings) -> set[int]:
    """Return strata that can be decoded from their plain rows alone, which needs no coordinates.

    A subset of decodable items is decodable, so one test can cover several small strata.
    """
    capacity = MAX_PLAIN_LOAD * PLAIN_ROWS * settings.plain_buckets
    groups, group_size = list[list[int]](), np.inf
    for number, items in item_lists.items():
        if len(items) <= capacity:
            if group_size + len(items) > capacity:
                groups.append([])
                group_size = 0
            groups[-1].append(number)
            group_size += len(items)
    proxy_settings, decodable_strata = _create_proxy_settings(settings), set[int]()
    for group in groups:
        hashes = np.concatenate([item_lists[number][:, HASH] for number in group])
        proxies = np.zeros((len(hashes), get_item_width(proxy_settings)), U64)
        proxies[:, HASH] = hashes
        indices = compute_bucket_indices(proxies, proxy_settings)
        indices.depths[:] = 0
        if peel_item_list(proxies, indices, proxy_settings).is_complete:
            decodable_strata.update(group)
    return decodable_strata


@lru_cache(maxsize=16)
def _create_proxy_settings(settings: Settings) -> Settings:
    """Return the settings of the narrowest items that have the same plain buckets."""
    return replace(Settings(dim=1), max_k=settings.max_k, compact=settings.compact)
