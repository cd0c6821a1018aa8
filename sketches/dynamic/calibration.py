"""Calibration: raking of the sample's weights to the exact weights in the cell counters."""

from typing import NamedTuple

import numpy as np

from sketches.dynamic.grid import DEEP_LEVELS, LEVEL_TABLES, BucketIndices
from sketches.dynamic.tables import TABLE_SHIFT, Tables, get_row_index
from sketches.jit import lean_kernel

RAKING_ROUNDS = 4
MIN_MEDIAN_MULTIPLE = 3  # a counter below this multiple of its table's median is a sum of unrelated cells
MAX_COLLISION_PROBABILITY = 0.5
MIN_REPEATED_SHARE = 0.05  # of the unobserved weight; below it, collisions with repeated items are negligible
DAMPING = 0.3  # in units of a row's weight; limits the adjustment in a counter with one or two rows
MIN_CELL_ROWS = 4  # with fewer rows, a counter's weight is matched only in part


class _RakingSteps(NamedTuple):
    """For each table, the uncertain items in its usable counters. The counters of all tables share one numbering."""

    items: np.ndarray  # (LEVEL_TABLES, n)
    counters: np.ndarray  # (LEVEL_TABLES, n)
    lengths: np.ndarray  # (LEVEL_TABLES,) the number of valid entries in each row of the arrays above


def calibrate_weights(
    counter_weights: Tables,
    indices: BucketIndices,
    observed_weights: np.ndarray,
    probabilities: np.ndarray,
    is_repeated: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the calibrated unobserved weight of each of n recovered items, and its calibration cell.

    A calibration cell is a set of items whose total weight was fixed, which variance estimates need to know.

    Args:
        counter_weights: The net weight in every cell counter, as floats. It is overwritten.
        indices: The counters of the items.
        observed_weights: Shape (n,). The weight of each item's own copies. It is negative for an unmatched
            deletion, which is added back to the counters and gets no unobserved weight.
        probabilities: Shape (n,). Each item's probability of being in the sample.
        is_repeated: Shape (n,). Whether each item has more than one copy.
    """
    estimated_weights = observed_weights / probabilities
    unobserved_weights = np.maximum(estimated_weights - observed_weights, 0)
    is_uncertain = unobserved_weights > 0
    if not is_uncertain.any():
        return unobserved_weights, np.zeros(len(is_uncertain), np.int64)
    is_live = observed_weights > 0
    if not is_live.all():  # cancel the unmatched deletions
        items, counters = _list_counters(indices, ~is_live)
        np.subtract.at(
            counter_weights.rows, counter_weights.get_row_indices(counters), estimated_weights[items]
        )
    is_usable = counter_weights.with_rows(np.zeros(len(counter_weights.rows), bool))
    for number, table in counter_weights:
        if indices.tables >> number & 1:
            is_usable.get_table(number)[:] = _find_significant_counters(table)
    if unobserved_weights[is_repeated].sum() >= MIN_REPEATED_SHARE * unobserved_weights.sum():
        is_usable.rows &= _find_confirmed_counters(counter_weights, indices, observed_weights, is_uncertain)

    # An item is missed with probability exp(-hazard).
    hazards = -np.log1p(-np.minimum(probabilities, 1 - 1e-9)) / probabilities
    item_count, max_counter_count = len(hazards), np.count_nonzero(is_usable.rows)
    step_items, step_counters = np.empty((2, LEVEL_TABLES, item_count), np.int32)
    steps = _RakingSteps(step_items, step_counters, np.zeros(LEVEL_TABLES, np.int64))
    sums, counter_rows = np.zeros((max_counter_count, 4)), np.empty(max_counter_count, np.int64)
    counter_count = _sum_by_counter(
        indices.counters, indices.depths, is_usable.starts, is_usable.rows, observed_weights, unobserved_weights,
        hazards, np.zeros(len(is_usable.rows), np.int32), steps, sums, counter_rows,
    )  # fmt: skip
    observed_sums, unobserved_sums, square_sums, hazard_sums = sums[:counter_count].T
    exact_weights = counter_weights.rows[counter_rows[:counter_count]]
    # A counter without a sampled item cannot be scaled, so each target is divided by the probability that its
    # counter has one. Otherwise sparse regions would lose weight.
    hit_probabilities = -np.expm1(-exact_weights * hazard_sums / (observed_sums + unobserved_sums))
    targets = np.maximum(exact_weights / hit_probabilities - observed_sums, 0)
    damping_weights = DAMPING * square_sums / np.where(unobserved_sums > 0, unobserved_sums, 1)

    # Fine levels go first, so that the coarse levels are matched best. Table numbers are levels modulo
    # LEVEL_TABLES: start above the levels that most items enter.
    first_table = np.bincount(indices.counters[:, 0] >> TABLE_SHIFT).argmax() + 8
    table_order = (first_table + np.arange(LEVEL_TABLES)) % LEVEL_TABLES
    cells, totals = np.zeros(item_count, np.int64), np.zeros((RAKING_ROUNDS + 1, counter_count))
    _rake_weights(steps, table_order, targets, damping_weights, totals, unobserved_weights, cells)
    return unobserved_weights, cells


@lean_kernel
def _sum_by_counter(
    counters: np.ndarray, depths: np.ndarray, starts: np.ndarray, is_usable: np.ndarray,
    observed_weights: np.ndarray, unobserved_weights: np.ndarray, hazards: np.ndarray, numbers: np.ndarray,
    steps: _RakingSteps, sums: np.ndarray, counter_rows: np.ndarray,
) -> int:  # fmt: skip
    """Number the usable counters that hold a live item, fill in `steps`, and return the number of counters.

    `numbers` receives 1 + the number of each row, and `counter_rows` the row of each number. A row of `sums` has
    the items' observed weight, their unobserved weight, its square, and their hazard.
    """
    counter_count = 0
    for item in range(len(depths)):
        observed_weight, unobserved_weight = observed_weights[item], unobserved_weights[item]
        for level in range(depths[item] if observed_weight > 0 else 0):
            row = get_row_index(starts, counters[item, level])
            if not is_usable[row]:
                continue
            if not numbers[row]:
                counter_rows[counter_count] = row
                counter_count += 1
                numbers[row] = counter_count
            counter, table = np.uint32(numbers[row] - 1), np.uint32(counters[item, level] >> TABLE_SHIFT)
            sums[counter, 0] += observed_weight
            sums[counter, 1] += unobserved_weight
            sums[counter, 2] += unobserved_weight * unobserved_weight
            sums[counter, 3] += hazards[item]
            entry = np.uint64(steps.lengths[table])
            steps.items[table, entry], steps.counters[table, entry] = item, counter
            steps.lengths[table] += unobserved_weight > 0
    return counter_count


@lean_kernel
def _rake_weights(
    steps: _RakingSteps, table_order: np.ndarray, targets: np.ndarray, damping_weights: np.ndarray,
    totals: np.ndarray, weights: np.ndarray, cells: np.ndarray,
) -> None:  # fmt: skip
    """Scale `weights` towards each counter's target in turn, and fill in the calibration `cells`.

    An item's cell is its finest counter that has MIN_CELL_ROWS items without a cell, or 0 if it has none.
    `totals` is zeroed scratch space with a row for each round and one more.
    """
    for round_index in range(RAKING_ROUNDS):
        for table in table_order:
            for entry in range(steps.lengths[table]):
                item, counter = np.uint32(steps.items[table, entry]), np.uint32(steps.counters[table, entry])
                totals[round_index, counter] += weights[item]
            for entry in range(steps.lengths[table]):
                item, counter = np.uint32(steps.items[table, entry]), np.uint32(steps.counters[table, entry])
                damping_weight = damping_weights[counter]
                weights[item] *= (targets[counter] + damping_weight) / (
                    totals[round_index, counter] + damping_weight
                )
    for table in table_order:
        for entry in range(steps.lengths[table]):
            totals[RAKING_ROUNDS, steps.counters[table, entry]] += cells[steps.items[table, entry]] == 0
        for entry in range(steps.lengths[table]):
            item, counter = np.uint32(steps.items[table, entry]), np.uint32(steps.counters[table, entry])
            if cells[item] == 0 and totals[RAKING_ROUNDS, counter] >= MIN_CELL_ROWS:
                cells[item] = 1 + counter


def _list_counters(indices: BucketIndices, is_selected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the item and the counter for every level that a selected item enters."""
    items, levels = np.nonzero(np.arange(DEEP_LEVELS) < (indices.depths * is_selected)[:, None])
    return items, indices.counters[items, levels]


def _find_significant_counters(table: np.ndarray) -> np.ndarray:
    """Return a mask of the positive counters that reach MIN_MEDIAN_MULTIPLE times the median of `table`."""
    is_positive, middle = table > 0, len(table) // 2
    if np.count_nonzero(is_positive) < middle:
        return is_positive
    ordered = np.partition(table, middle)  # several times faster than `np.median`
    median = (ordered[middle] + ordered[: len(table) - middle].max()) / 2
    return is_positive & (table >= MIN_MEDIAN_MULTIPLE * median)


def _find_confirmed_counters(
    counter_weights: Tables, indices: BucketIndices, observed_weights: np.ndarray, is_uncertain: np.ndarray
) -> np.ndarray:
    """Return a mask of the rows of `counter_weights` with an uncertain item that is not a probable collision."""
    items, counters = _list_counters(indices, is_uncertain)
    rows, table_numbers = counter_weights.get_row_indices(counters), counters >> TABLE_SHIFT
    other_weights = counter_weights.rows[rows] - observed_weights[items]
    is_confirmed = np.zeros(len(counter_weights.rows), bool)
    for number, table in counter_weights:
        if len(entries := np.flatnonzero(table_numbers == number)):
            is_confirmed[rows[entries[~_find_probable_collisions(table, other_weights[entries])]]] = True
    return is_confirmed


def _find_probable_collisions(table: np.ndarray, other_weights: np.ndarray) -> np.ndarray:
    """Return a mask of the items whose counter probably owes its weight to another cell with the same hash.

    A point with many copies and no id is a single item, so it is usually not sampled, yet it fills a counter on
    every level. Scaling an unrelated item up to that counter would move weight from frequent points to rare ones.

    `other_weights` is each item's counter less the item's own weight. Collisions alone would give it the
    distribution of `table`, since hashing is random. So for each power of two, the ratio of its frequency in
    `table` to its frequency in `other_weights` estimates the probability of a collision (the local false
    discovery rate).
    """
    bins = np.frexp(np.concatenate([table, other_weights]))[1]
    bins -= bins.min() - 1
    # Bin 0 is for empty counters, which rounding can leave slightly positive.
    bins[np.concatenate([table, other_weights]) <= 1e-12 * table.max()] = 0
    table_bins, item_bins = bins[: len(table)], bins[len(table) :]
    table_frequencies = np.bincount(table_bins, minlength=bins.max() + 1)[item_bins] / len(table)
    item_frequencies = np.bincount(item_bins)[item_bins] / len(item_bins)
    return (item_bins > 0) & (table_frequencies > MAX_COLLISION_PROBABILITY * item_frequencies)
