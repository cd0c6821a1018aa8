"""Recovery of moderately repeated points on a lattice, by testing candidates against the heavy-hitter counters.

Without ids, a point with dozens of copies is too light to be decoded from the heavy-hitter counters, yet it is
sampled with the probability of a single point. Such points dominate the variance of every estimate. Testing a
*given* point against the counters is an order of magnitude more sensitive than decoding an unknown one, and on a
lattice the frequent points can be predicted: a candidate takes its first coordinates from one sampled point and
the rest from another. On other data the first batch of candidates finds nothing, and the search stops.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from sketches.dynamic.encoding import decode_weights
from sketches.dynamic.heavy_hitter_decoding import DecodedHeavyHitters
from sketches.dynamic.items import (
    HASH,
    PAYLOAD,
    TAG,
    create_empty_items,
    generate_salts,
    get_counts,
    get_item_width,
    get_payload_words,
    hash_item,
)
from sketches.dynamic.sampler import compute_stratum
from sketches.dynamic.settings import Settings
from sketches.dynamic.sorted_items import SortedItems
from sketches.hashing import U64
from sketches.jit import kernel, lean_kernel

MIN_MEAN_COUNT = 2  # of the unobserved items, weighted by size; below it, copies add little variance
MAX_BATCH_SIZE, MAX_BATCH_WORDS = 1 << 14, 1 << 20
MAX_BATCHES = 16
MIN_BATCH_YIELD = 0.01  # the share of the unobserved weight that a batch must find for the search to continue
_EMPTY_SLOT = ~U64(0)  # hashes have fewer than 64 bits


class CandidateSearchResult(NamedTuple):
    items_by_stratum: dict[int, np.ndarray]  # the unsampled candidates that were found, with estimated counts
    candidate_hashes: np.ndarray  # of the found items, and of the sampled items that were candidates too


def search_candidates(
    sample: SortedItems, probabilities: np.ndarray, heavy_hitters: Mapping[int, DecodedHeavyHitters]
) -> CandidateSearchResult | None:
    """Find repeated points that are not in `sample`, or return None if the data has few repeated points.

    Args:
        sample: The n recovered items.
        probabilities: Shape (n,). Each item's probability of recovery.
        heavy_hitters: The decoded counters of each saturated stratum.
    """
    counts = np.where(sample.headers[:, TAG] == 0, np.maximum(get_counts(sample.headers), 0), 0)
    estimated_weights = counts * sample.weights / probabilities
    unobserved_weights = estimated_weights * (1 - probabilities)
    if (unobserved_weights * counts).sum() <= MIN_MEAN_COUNT * unobserved_weights.sum():
        return None

    settings = sample.settings
    items, rng = sample.gather_lanes(0, get_item_width(settings)), np.random.default_rng(settings.seed)
    batch_size = min(MAX_BATCH_SIZE, MAX_BATCH_WORDS // items.shape[1])
    cumulative_weights = np.cumsum(estimated_weights)
    found_items = {stratum: create_empty_items(settings) for stratum in heavy_hitters}
    hash_set = np.full(2 * MAX_BATCHES * MAX_BATCH_SIZE, _EMPTY_SLOT)
    is_candidate = np.zeros(len(items), bool)
    for _ in range(MAX_BATCHES):
        # A systematic sample by weight, in which each row is paired with a random other.
        thresholds = (np.arange(batch_size) + rng.random()) * (cumulative_weights[-1] / batch_size)
        parents = np.searchsorted(cumulative_weights[:-1], thresholds, side="right")
        candidates = _generate_candidates(items, parents, rng, settings)
        is_new = np.empty(len(candidates), bool)
        _mark_new_candidates(candidates, items, hash_set, is_new, is_candidate)
        found_weight = 0.0
        for stratum, found in _test_candidates(candidates[is_new], heavy_hitters, settings):
            found_items[stratum] = np.concatenate([found_items[stratum], found])
            found_weight += get_counts(found) @ decode_weights(get_payload_words(found, settings), settings)
        if found_weight < MIN_BATCH_YIELD * unobserved_weights.sum():
            break
    hashes = [items[is_candidate, HASH], *(found[:, HASH] for found in found_items.values())]
    return CandidateSearchResult(found_items, np.concatenate(hashes))


def _generate_candidates(
    items: np.ndarray, parents: np.ndarray, rng: np.random.Generator, settings: Settings
) -> np.ndarray:
    """Return one-point crossovers of random pairs of `items[parents]`, as items with count 0.

    A crossover that equals a parent is dropped, so that being a candidate does not depend on being sampled.
    """
    prefix_rows, suffix_rows = parents, rng.permutation(parents)
    prefix_bits = rng.integers(1, settings.stored_dim + 1, len(parents)) * (
        8 * settings.stored_dtype.itemsize
    )
    candidates = np.zeros((len(parents), items.shape[1]), U64)
    _fill_crossovers(items, prefix_rows, suffix_rows, prefix_bits, generate_salts(settings), candidates)
    hashes = candidates[:, HASH]
    return candidates[(hashes != items[prefix_rows, HASH]) & (hashes != items[suffix_rows, HASH])]


@lean_kernel
def _fill_crossovers(
    items: np.ndarray,
    prefix_rows: np.ndarray,
    suffix_rows: np.ndarray,
    prefix_bits: np.ndarray,
    salts: np.ndarray,
    candidates: np.ndarray,
) -> None:
    for row in range(len(candidates)):
        for word in range(len(salts) - 1):
            bit_count = max(prefix_bits[row] - 64 * word, 0)
            mask = ~U64(0) if bit_count >= 64 else (U64(1) << U64(bit_count)) - U64(1)
            prefix, suffix = items[prefix_rows[row], PAYLOAD + word], items[suffix_rows[row], PAYLOAD + word]
            candidates[row, PAYLOAD + word] = (prefix & mask) | (suffix & ~mask)
        candidates[row, HASH] = hash_item(U64(0), candidates, row, PAYLOAD, salts)


@kernel
def _mark_new_candidates(
    candidates: np.ndarray,
    items: np.ndarray,
    hash_set: np.ndarray,
    is_new: np.ndarray,
    is_candidate: np.ndarray,
) -> None:
    """Insert each candidate's hash into the open-addressed `hash_set`, whose length is a power of two.

    A candidate is new if its hash was neither in the set nor among `items`, which are sorted by hash.
    `is_candidate` is set for the `items` that occur among the candidates.
    """
    slot_mask, item_hashes = U64(len(hash_set) - 1), items[:, HASH].copy()
    for row in range(len(candidates)):
        item_hash = candidates[row, HASH]
        slot = item_hash & slot_mask
        while hash_set[slot] != _EMPTY_SLOT and hash_set[slot] != item_hash:
            slot = (slot + U64(1)) & slot_mask
        is_new[row] = False
        if hash_set[slot] == _EMPTY_SLOT:
            hash_set[slot] = item_hash
            # With `np.searchsorted`, loading the cached kernel would import SciPy, which takes 0.4 s.
            index, end = 0, len(items) - 1
            while index < end:
                middle = (index + end) // 2
                index, end = (middle + 1, end) if item_hashes[middle] < item_hash else (index, middle)
            is_new[row] = item_hashes[index] != item_hash
            is_candidate[index] |= not is_new[row]


def _test_candidates(
    candidates: np.ndarray, heavy_hitters: Mapping[int, DecodedHeavyHitters], settings: Settings
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each saturated stratum with the `candidates` that are present in it, with their counts set."""
    strata = np.empty(len(candidates), np.int64)
    weights = np.ascontiguousarray(decode_weights(get_payload_words(candidates, settings), settings))
    _fill_strata(candidates, weights, strata)
    for stratum, decoded in heavy_hitters.items():
        members = candidates[strata == stratum]
        get_counts(members)[:] = decoded.estimate_counts(members)
        yield stratum, members[get_counts(members) > 0]


@lean_kernel
def _fill_strata(items: np.ndarray, weights: np.ndarray, strata: np.ndarray) -> None:
    for row in range(len(items)):
        strata[row] = compute_stratum(items[row, HASH], weights[row])
