"""Recovery of a coreset from a sketch: decode the strata, weight items by inverse probability, and calibrate."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import batched
from typing import NamedTuple

import numpy as np

from sketches.coresets.coreset import Coreset
from sketches.coresets.sample import SamplingDiagnostics
from sketches.dynamic.calibration import calibrate_weights
from sketches.dynamic.candidates import search_candidates
from sketches.dynamic.counters import TOTAL_TABLE
from sketches.dynamic.decoding import DecodedStratum, decode_strata, validate_stored_points
from sketches.dynamic.depletion import correct_for_depletion
from sketches.dynamic.encoding import decode_groups
from sketches.dynamic.grid import (
    LEVEL_TABLES,
    SHALLOW_LEVELS,
    BucketIndices,
    compute_positions,
)
from sketches.dynamic.heavy_hitter_decoding import DecodedHeavyHitters, decode_heavy_hitters
from sketches.dynamic.items import HASH, HASH_BITS, TAG, get_counts, get_payload_words
from sketches.dynamic.peeling import get_table_starts
from sketches.dynamic.sampler import compute_tail_probability
from sketches.dynamic.settings import PLAIN_ROWS, Settings
from sketches.dynamic.sorted_items import SortedItems
from sketches.dynamic.strata import StrataState
from sketches.dynamic.tables import TABLE_SHIFT, Tables, get_row_index
from sketches.ids import decode_ids
from sketches.jit import lean_kernel
from sketches.space import EARTH_RADIUS_KM

COVERAGE_MISS_PROBABILITY = 0.05


class _SaturatedStratum(NamedTuple):
    """A stratum that was decoded only in part."""

    items: np.ndarray  # the recovered items
    blocked_buckets: np.ndarray  # see `PeelResult`
    heavy_hitters: DecodedHeavyHitters


def recover_coreset(state: StrataState, columns: tuple[str, ...] | None) -> Coreset:
    """Decode `state` into a coreset whose coordinates are named `columns`. The sketch's contents do not change.

    Raises:
        CorruptDataError: The tables of `state` are not a sum of items.
    """
    settings, strata = state.settings, list(decode_strata(state))
    complete_strata = [stratum for stratum in strata if stratum.peeled.is_complete]
    saturated_strata = {
        stratum.stratum: _add_heavy_hitters(stratum, settings)
        for stratum in strata
        if not stratum.peeled.is_complete
    }
    complete_lists = [stratum.peeled.items for stratum in complete_strata]
    if saturated_strata:
        sample, probabilities = _complete_sample(complete_lists, saturated_strata, settings)
    else:
        sample = SortedItems(complete_lists, settings)
        probabilities = np.ones(len(sample))
    counts, tags = get_counts(sample.headers).copy(), sample.headers[:, TAG]
    observed_weights = counts * sample.weights
    priorities = compute_priorities(sample.headers)
    unobserved_weights, calibration_cells, diagnostics = np.zeros(len(sample)), None, SamplingDiagnostics()
    if saturated_strata:
        unobserved_weights, calibration_cells, diagnostics = _estimate_unobserved_weights(
            _weigh_cells(state, strata, complete_strata, sample),
            sample.indices,
            observed_weights,
            probabilities,
            priorities,
            counts > 1,
        )
        if not diagnostics.missing_weight:
            radius = _estimate_coverage_radius(sample, unobserved_weights > 0, saturated_strata)
            diagnostics = replace(diagnostics, coverage_radius=radius)

    is_live, is_repeated = counts > 0, (counts > 1) & (tags != 0)
    live_rows = slice(None) if is_live.all() else is_live
    points, projection = sample.gather_points()[live_rows], settings.space.projection
    attribute_words = sample.attribute_words[live_rows]
    return Coreset(
        projection.lift(points) if projection else points,
        (observed_weights + unobserved_weights)[live_rows],
        metric=settings.metric,
        scale=settings.scale,
        projection=projection,
        groups=decode_groups(attribute_words, sample.attribute_settings),
        columns=columns,
        max_k=settings.max_k,
        copies=observed_weights[live_rows],
        exact=not saturated_strata,
        unmatched_deletes=round(-(counts[~is_live] / probabilities[~is_live]).sum()),
        repeated_items=round(((counts[is_repeated] - 1) / probabilities[is_repeated]).sum()),
        priorities=priorities[live_rows],
        calibration_cells=None if calibration_cells is None else calibration_cells[live_rows],
        diagnostics=diagnostics,
        ids=decode_ids(tags[live_rows], attribute_words, sample.attribute_settings),
        check_input=False,
    )


def compute_priorities(items: np.ndarray) -> np.ndarray:
    """Return the high bits of each item's hash in [0, 1). They select no bucket, slot or stratum directly."""
    return items.view(np.int64)[:, HASH] * 2.0**-HASH_BITS


def _add_heavy_hitters(stratum: DecodedStratum, settings: Settings) -> _SaturatedStratum:
    """Return a stratum that was decoded only in part, with the items of its heavy-hitter counters added."""
    items, blocked_buckets = stratum.peeled
    assert blocked_buckets is not None
    heavy_hitters = decode_heavy_hitters(stratum.build_heavy_hitter_counters(settings))
    if len(heavy_hitters.items):
        validate_stored_points(get_payload_words(heavy_hitters.items, settings), settings)
        is_new = ~np.isin(heavy_hitters.items[:, HASH], items[:, HASH])
        items = np.concatenate([items, heavy_hitters.items[is_new]])
    return _SaturatedStratum(items, blocked_buckets, heavy_hitters)


def _weigh_cells(
    state: StrataState,
    strata: list[DecodedStratum],
    complete_strata: list[DecodedStratum],
    sample: SortedItems,
) -> Tables:
    """Return the net weight of all items in each cell counter. The first lists of `sample` are `complete_strata`."""
    counters = state.cell_counters.copy()  # they count the strata that have tables
    listed_items = [stratum.listed_items for stratum in strata if stratum.listed_items] + [
        (stratum.peeled.items, indices)
        for stratum, indices in zip(complete_strata, sample.list_indices, strict=False)
        if not stratum.tables
    ]
    table_masks = [sample.indices.tables, *(indices.tables for _, indices in listed_items)]
    counters.allocate_tables(int(np.bitwise_or.reduce(table_masks)) | 1 << TOTAL_TABLE)
    for items, indices in listed_items:
        counters.add_items(items, indices)
    return counters.to_weights()


def _complete_sample(
    complete_lists: list[np.ndarray], saturated_strata: dict[int, _SaturatedStratum], settings: Settings
) -> tuple[SortedItems, np.ndarray]:
    """Add the repeated points that a candidate search finds. Return all recovered items and their probabilities."""
    sample = SortedItems(complete_lists + [stratum.items for stratum in saturated_strata.values()], settings)
    is_candidate = np.zeros(len(sample), bool)
    probabilities = _compute_recovery_probabilities(sample, is_candidate, saturated_strata)
    heavy_hitters = {number: stratum.heavy_hitters for number, stratum in saturated_strata.items()}
    if (search := search_candidates(sample, probabilities, heavy_hitters)) is None:
        return sample, probabilities
    partial_lists = [
        np.concatenate([stratum.items, search.items_by_stratum[number]])
        for number, stratum in saturated_strata.items()
    ]
    sample = SortedItems(complete_lists + partial_lists, settings)
    is_candidate = np.zeros(len(sample), bool)
    is_candidate[np.searchsorted(sample.headers[:, HASH], search.candidate_hashes)] = True
    return sample, _compute_recovery_probabilities(sample, is_candidate, saturated_strata)


@lean_kernel
def _intersect_bucket_masks(
    buckets: np.ndarray,
    depths: np.ndarray,
    starts: np.ndarray,
    bucket_masks: np.ndarray,
    item_masks: np.ndarray,
) -> None:
    """Set each of `item_masks` to the bits that all of the item's buckets have in `bucket_masks`."""
    for item in range(len(depths)):
        mask = 0xFF
        for column in range(PLAIN_ROWS + depths[item]):
            mask &= bucket_masks[get_row_index(starts, buckets[item, column])]
        item_masks[item] = mask


def _find_open_items(sample: SortedItems, strata: Iterable[_SaturatedStratum]) -> Iterator[np.ndarray]:
    """Yield, for each of `strata`, a mask of the items that have a bucket in it that is not blocked."""
    buckets, _, depths, _ = sample.indices
    for batch in batched(strata, 8, strict=False):  # one bit of a byte for each stratum
        bucket_masks = np.bitwise_or.reduce(
            [stratum.blocked_buckets * np.uint8(1 << bit) for bit, stratum in enumerate(batch)]
        )
        item_masks = np.empty(len(sample), np.uint8)
        _intersect_bucket_masks(buckets, depths, get_table_starts(sample.settings), bucket_masks, item_masks)
        yield from ((item_masks & (1 << bit)) == 0 for bit in range(len(batch)))


def _compute_recovery_probabilities(
    sample: SortedItems, is_candidate: np.ndarray, saturated_strata: dict[int, _SaturatedStratum]
) -> np.ndarray:
    """Return each item's probability of recovery over its random stratum, with all other items held fixed.

    The last lists of `sample` are those of `saturated_strata`.
    """
    weights = sample.weights if sample.settings.weighted else np.ones(1)
    start, end = min(saturated_strata), max(saturated_strata) + 1
    probabilities = np.zeros(len(sample))
    probabilities += 1 - compute_tail_probability(start, weights) + compute_tail_probability(end, weights)
    open_masks = _find_open_items(sample, saturated_strata.values())
    own_positions = iter(sample.list_positions[-len(saturated_strata) :])
    has_anonymous_items = not sample.headers[:, TAG].all()
    for stratum in range(start, end):
        stratum_probabilities = compute_tail_probability(stratum, weights)
        stratum_probabilities -= compute_tail_probability(stratum + 1, weights)
        if stratum in saturated_strata:
            is_recoverable = next(open_masks)
            is_recoverable[next(own_positions)] = True
            if has_anonymous_items:
                heavy_hitters = saturated_strata[stratum].heavy_hitters
                is_recoverable |= heavy_hitters.find_recoverable_items(sample.headers, is_candidate)
            stratum_probabilities = stratum_probabilities * is_recoverable
        probabilities += stratum_probabilities
    # Rounding can leave the sum of a certain item's terms just below 1.
    return np.where(probabilities > 1 - 1e-12, 1, np.maximum(probabilities, 1e-30))


def _estimate_unobserved_weights(
    counter_weights: Tables,
    indices: BucketIndices,
    observed_weights: np.ndarray,
    probabilities: np.ndarray,
    priorities: np.ndarray,
    is_repeated: np.ndarray,
) -> tuple[np.ndarray, np.ndarray | None, SamplingDiagnostics]:
    """Return each item's unobserved weight and calibration cell, and the diagnostics."""
    net_weight = counter_weights.get_table(TOTAL_TABLE)[0]
    unmatched_weight = -(observed_weights / probabilities)[observed_weights < 0].sum()
    calibration_cells, depleted_share, missing_weight = None, 0.0, 0.0
    if unmatched_weight >= net_weight:
        # The counters are net of unmatched deletions, so the error of that estimate would dominate them.
        unobserved_weights = observed_weights / probabilities - observed_weights
    else:
        total = max(net_weight + unmatched_weight - observed_weights[observed_weights > 0].sum(), 0)
        probabilities, depleted_share, missing_weight = correct_for_depletion(
            observed_weights, probabilities, priorities, total
        )
        unobserved_weights, calibration_cells = calibrate_weights(
            counter_weights, indices, observed_weights, probabilities, is_repeated
        )
        unobserved_weights *= total / (unobserved_weights.sum() or 1)
    return (
        unobserved_weights,
        calibration_cells,
        SamplingDiagnostics(
            max_unobserved_weight=float(unobserved_weights.max(initial=0)),
            depleted_share=depleted_share,
            missing_weight=missing_weight,
        ),
    )


@lean_kernel
def _fill_magnitudes(
    points: np.ndarray, first: int, dim: int, rows: np.ndarray, magnitudes: np.ndarray
) -> None:
    """Set `magnitudes[rows]` to the largest absolute value in each of `points[:, first : first + dim]`."""
    for index in range(len(rows)):
        magnitude = 0.0
        for column in range(first, first + dim):
            magnitude = max(magnitude, abs(points[index, np.uint64(column)]))
        magnitudes[rows[index]] = magnitude


def _estimate_coverage_radius(
    sample: SortedItems, is_uncertain: np.ndarray, saturated_strata: dict[int, _SaturatedStratum]
) -> float:
    """Return the cell diameter of the finest grid level on which a point alone in its cell is 95% recoverable.

    Such a point is alone on the finer levels too, and is lost only if other cells block its bucket on all of them.
    An unrecovered point therefore shares its cell with others, and a cell of several points has a sampled one.
    The levels are those of the uncertain item farthest from the origin, since it has the coarsest.
    """
    if not is_uncertain.any():
        return math.inf
    settings, magnitudes = sample.settings, np.empty(len(sample))
    for items, rows in zip(sample.item_lists, sample.list_positions, strict=True):
        points, _, first = compute_positions(items, settings)
        _fill_magnitudes(points, first, settings.stored_dim, rows, magnitudes)
    largest = int(np.where(is_uncertain, magnitudes, -1).argmax())
    # A table's number is its level modulo LEVEL_TABLES, and an item's top level is just above its magnitude.
    min_top_level = math.frexp(magnitudes[largest])[1] // 2 - 1
    top_level = (
        min_top_level
        + (int(sample.indices.counters[largest, 0] >> TABLE_SHIFT) - min_top_level) % LEVEL_TABLES
    )

    miss_probability, starts = 1.0, get_table_starts(settings)
    for level in range(top_level - SHALLOW_LEVELS + 1, top_level + 1):
        if settings.grouped and level % 2:  # other groups block these levels even where the space is empty
            continue
        start, end = starts[level % LEVEL_TABLES :][:2]
        miss_probability *= max(
            np.count_nonzero(stratum.blocked_buckets[start:end]) for stratum in saturated_strata.values()
        ) / (end - start)
        if miss_probability <= COVERAGE_MISS_PROBABILITY:
            diameter = 4.0**level * math.sqrt(settings.stored_dim)
            return math.radians(diameter) * EARTH_RADIUS_KM if settings.metric == "haversine" else diameter
    return math.inf
