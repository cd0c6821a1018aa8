"""Decoding of heavy-hitter counters. A bit's *margin* is its count of 1s less its count of 0s."""

import math
from typing import NamedTuple

import numpy as np

from sketches.dynamic.heavy_hitters import HeavyHitterCounters, compute_buckets, compute_xor_mask
from sketches.dynamic.items import (
    HASH,
    HASH_BITS,
    PAYLOAD,
    TAG,
    create_empty_items,
    generate_salts,
    get_counts,
    get_item_width,
    hash_item,
)
from sketches.dynamic.settings import Settings
from sketches.hashing import U64
from sketches.jit import lean_inlined, lean_kernel

DECODING_ROUNDS = 5  # the most items that are decoded from one bucket
# A given item is tested by correlating its bits with a bucket's last counters. The noise is sub-Gaussian, so an
# absent item passes with probability below 1e-9.
MAX_TESTED_WORDS = 32
DETECTION_STANDARD_ERRORS = 6.5


class DecodedHeavyHitters(NamedTuple):
    """The decoded items of one stratum, and what determines whether another item could be recovered from it."""

    items: np.ndarray  # with estimated counts
    # Shape (DECODING_ROUNDS, buckets). An added item is decoded in a round if its count exceeds `min_counts`,
    # and leaves that round's item decodable if its count is below `noise_margins`.
    min_counts: np.ndarray
    noise_margins: np.ndarray
    # Shape (DECODING_ROUNDS + 1, buckets). The root mean square margin before each round and after the last.
    noise_levels: np.ndarray
    residual_counters: np.ndarray  # the counters less the decoded items. No rows if every item has an id.
    payload_words: int

    def find_recoverable_items(self, items: np.ndarray, is_candidate: np.ndarray) -> np.ndarray:
        """Return a mask of the n `items` that would be recovered if each alone were added to this stratum.

        An item is recovered by decoding, or by `estimate_counts` if it is set in the (n,) mask `is_candidate`.
        """
        buckets, counts = compute_buckets(items, self.min_counts.shape[1]), get_counts(items).copy()
        is_decodable, reaches_round = np.zeros(len(items), bool), items[:, TAG] == 0
        completed_rounds = np.zeros(len(items), np.int64)
        for min_counts, noise_margins in zip(self.min_counts, self.noise_margins, strict=True):
            if not reaches_round.any():
                break
            is_decodable |= reaches_round & (counts > min_counts.take(buckets))
            reaches_round &= counts < noise_margins.take(buckets)
            completed_rounds += reaches_round
        if not is_candidate.any():
            return is_decodable
        # The threshold of `estimate_counts`, solved for a count that itself adds to the noise level.
        bit_count = _count_tested_bits(self.payload_words)
        factor = DETECTION_STANDARD_ERRORS / math.sqrt(bit_count - DETECTION_STANDARD_ERRORS**2)
        return is_decodable | is_candidate & (counts > factor * self.noise_levels[completed_rounds, buckets])

    def estimate_counts(self, candidates: np.ndarray) -> np.ndarray:
        """Return the count of each of `candidates` in this stratum, or 0 if that is not significantly positive."""
        sums = np.zeros(len(candidates), np.int64)
        if not len(self.residual_counters):
            return sums
        buckets = compute_buckets(candidates, len(self.residual_counters))
        _correlate_bits(self.residual_counters, candidates, buckets, sums)
        bit_count = _count_tested_bits(self.payload_words)
        thresholds = DETECTION_STANDARD_ERRORS * math.sqrt(bit_count) * self.noise_levels[-1, buckets]
        return np.where(sums > thresholds, np.rint(sums / bit_count), 0).astype(np.int64)


def _count_tested_bits(payload_words: int) -> int:
    return 64 * min(payload_words, MAX_TESTED_WORDS - 1) + HASH_BITS


@lean_inlined
def _compute_margin(counters: np.ndarray, column: int, total: np.uint32) -> np.int32:
    return np.int32(2 * counters[U64(column)] - total)


@lean_kernel
def _correlate_bits(rows: np.ndarray, items: np.ndarray, buckets: np.ndarray, sums: np.ndarray) -> None:
    """Sum the tested margins of each item's bucket, negated where the item's bit is 0."""
    word_count = rows.shape[1] // 64 - 1
    for item in range(len(items)):
        item_hash, counters, correlation = items[item, HASH], rows[buckets[item]], np.int64(0)
        total = counters[-1]
        for word in range(max(word_count + 1 - MAX_TESTED_WORDS, 0), word_count + 1):
            bits = item_hash
            if word < word_count:
                bits = items[item, U64(PAYLOAD + word)] ^ compute_xor_mask(item_hash, word)
            for bit in range(64 if word < word_count else HASH_BITS):
                margin = np.int64(_compute_margin(counters, 64 * word + bit, total))
                correlation += margin if (bits >> U64(bit)) & U64(1) else -margin
        sums[item] = correlation


@lean_kernel
def _measure_buckets(
    rows: np.ndarray, salts: np.ndarray, items: np.ndarray, is_valid: np.ndarray, max_margins: np.ndarray,
    square_sums: np.ndarray,
) -> None:  # fmt: skip
    """For each row of counters, test whether its majority bits are an item, and measure its margins."""
    word_count = rows.shape[1] // 64 - 1
    column_count = 64 * word_count + HASH_BITS  # the hash's other bits are constant
    first_tested_column = 64 * max(word_count + 1 - MAX_TESTED_WORDS, 0)
    for row in range(len(rows)):
        counters, total = rows[row], rows[row, -1]
        max_margin, square_sum = np.int32(0), U64(0)
        for column in range(column_count):
            max_margin = max(max_margin, np.int32(abs(_compute_margin(counters, column, total))))
        shift = 0
        while max_margin >> shift >= 1 << 26:  # keeps the sum of squares below 2^64
            shift += 1
        for column in range(first_tested_column, column_count):
            scaled_margin = np.int64(_compute_margin(counters, column, total)) >> shift
            square_sum += U64(scaled_margin * scaled_margin)
        max_margins[row], square_sums[row] = max_margin, np.float64(square_sum) * (1 << 2 * shift)
        for word in range(word_count, -1, -1):
            bits = U64(0)
            for bit in range(64):
                bits |= U64(_compute_margin(counters, 64 * word + bit, total) > 0) << U64(bit)
            if word == word_count:
                items[row, HASH] = bits & U64((1 << HASH_BITS) - 1)
            else:
                items[row, PAYLOAD + word] = bits ^ compute_xor_mask(items[row, HASH], word)
        is_valid[row] = hash_item(U64(0), items, row, PAYLOAD, salts) == items[row, HASH]


def _measure_rows(rows: np.ndarray, settings: Settings) -> tuple[np.ndarray, ...]:
    """Return each row's majority item, whether that is valid, and its largest and root mean square margin."""
    items, is_valid = np.zeros((len(rows), get_item_width(settings)), U64), np.empty(len(rows), bool)
    max_margins, square_sums = np.empty((2, len(rows)))
    _measure_buckets(rows, generate_salts(settings), items, is_valid, max_margins, square_sums)
    return items, is_valid, max_margins, np.sqrt(square_sums / _count_tested_bits(settings.payload_words))


def decode_heavy_hitters(counters: HeavyHitterCounters) -> DecodedHeavyHitters:
    """Decode each bucket's heaviest item, subtract it from a copy of the counters, and repeat."""
    settings, residual_counters = counters.settings, counters.rows
    min_counts, noise_margins = np.zeros((2, DECODING_ROUNDS, settings.heavy_hitter_buckets))
    noise_levels = np.zeros((DECODING_ROUNDS + 1, settings.heavy_hitter_buckets))
    decoded_items, buckets = [create_empty_items(settings)], np.arange(len(residual_counters))
    items, is_valid, max_margins, noise_levels[:, buckets] = _measure_rows(residual_counters, settings)
    for round_index in range(DECODING_ROUNDS):
        min_counts[round_index, buckets] = max_margins
        if not is_valid.any():
            break
        items, buckets = items[is_valid], buckets[is_valid]
        rows = residual_counters[buckets]
        margins = (2 * rows - rows[:, -1:]).view(np.int32)
        counts = np.rint(np.abs(margins[:, : HASH_BITS - 64]).mean(axis=1)).astype(np.uint32)
        is_set = margins > 0
        is_set[:, -1] = True  # the total count
        rows -= is_set * counts[:, None]
        get_counts(items)[:] = counts
        next_items, is_valid, max_margins, noise = _measure_rows(rows, settings)
        noise_margins[round_index, buckets] = counts - max_margins
        exceeds_noise = counts > max_margins
        decoded_items.append(items[exceeds_noise])
        items, is_valid, max_margins, buckets = (
            array[exceeds_noise] for array in (next_items, is_valid, max_margins, buckets)
        )
        residual_counters = residual_counters if round_index else residual_counters.copy()
        residual_counters[buckets] = rows[exceeds_noise]
        noise_levels[round_index + 1 :, buckets] = noise[exceeds_noise]
    return DecodedHeavyHitters(
        np.concatenate(decoded_items),
        min_counts,
        noise_margins,
        noise_levels,
        residual_counters,
        settings.payload_words,
    )
