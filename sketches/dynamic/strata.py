"""The strata and cell counters of a sketch, and the steps that update them.

A stratum is a list of signed items until tables would be smaller. The representation does not affect any
result, because every read goes through `sketches.dynamic.decoding`, which treats each stratum as tables.
"""

from functools import partial
from typing import NamedTuple, Self

import numpy as np

from sketches.dynamic.counters import CellCounters
from sketches.dynamic.grid import compute_bucket_indices
from sketches.dynamic.heavy_hitters import HeavyHitterCounters
from sketches.dynamic.items import MIN_TASK_BYTES, group_by_stratum, merge_items, negate_items
from sketches.dynamic.kset import KSet
from sketches.dynamic.settings import Settings
from sketches.locking import call_locked
from sketches.redo_log import RedoLog, Step, create_applied_flag, plan_concurrent_steps
from sketches.threads import get_thread_count

_MIN_BATCH_BYTES = 1 << 15  # below this size, the overhead of a kernel call exceeds the work on its items
_BLOCK_SIZE = 1 << 14  # items whose bucket indices are held at once


class Stratum(NamedTuple):
    """The items of a stratum are those in its tables, if it has any, plus those in its lists."""

    tables: tuple[KSet, HeavyHitterCounters] | None = None
    item_lists: tuple[np.ndarray, ...] = ()
    length: int = 0  # rows in `item_lists`
    merged_length: int = 0  # `length` when duplicates were last merged

    @classmethod
    def from_distinct_items(cls, items: np.ndarray) -> Stratum:
        """Return a stratum without tables that holds the output of `merge_items`."""
        return cls(None, (items,), len(items), len(items))


_EMPTY_STRATUM = Stratum()


class StrataState:
    """The data structure of the method "strata". `sketches.state.SketchState` describes its interface."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.redo_log = RedoLog()
        self.strata: dict[int, Stratum] = {}
        self.cell_counters = CellCounters(settings)  # counts only the items that are in tables

    @property
    def nbytes(self) -> int:
        arrays = [self.cell_counters.rows]
        for stratum in self.strata.values():
            arrays += [*stratum.item_lists, *(tables.rows for tables in stratum.tables or ())]
        return sum(array.nbytes for array in arrays)

    def add_items(self, words: np.ndarray, tags: np.ndarray, counts: np.ndarray) -> list[Step]:
        strata = group_by_stratum(words, tags, counts, self.settings)
        total_bytes = sum(items.nbytes for items in strata.values())
        if total_bytes < MIN_TASK_BYTES or (thread_count := get_thread_count()) == 1:
            return [partial(self._add_to_stratum, number, items) for number, items in strata.items()]
        # One stratum usually has half of the items, so more than two threads must share it.
        tasks: list[tuple[int, Step]] = []
        task_bytes = max(total_bytes // thread_count, MIN_TASK_BYTES)
        for number, items in strata.items():
            tables = self.strata.get(number, _EMPTY_STRATUM).tables
            part_count = max(round(items.nbytes / task_bytes), 1) if tables else 1
            first, *others = np.array_split(items, part_count) if part_count > 1 else [items]
            tasks.append((len(first), partial(self._add_to_stratum, number, first)))
            tasks += [(len(part), partial(self._add_to_tables, tables, part)) for part in others if tables]
        return [plan_concurrent_steps(step for _, step in sorted(tasks, key=lambda task: -task[0]))]

    def merge_state(self, other: Self, sign: int) -> list[Step]:
        steps: list[Step] = [partial(self.cell_counters.merge_tables, other.cell_counters, sign)]
        for number, source in other.strata.items():
            if source.tables:
                steps += [
                    partial(self._move_to_tables, number),
                    partial(self._merge_tables, number, source.tables, sign),
                ]
            steps += [
                partial(self._add_to_stratum, number, items, sign)
                for items in source.item_lists
                if len(items)
            ]
        return steps

    def _plan_replacement(self, number: int, stratum: Stratum) -> Step:
        return partial(self.strata.__setitem__, number, stratum)

    def _add_to_stratum(self, number: int, items: np.ndarray, sign: int = 1) -> list[Step]:
        items = items if sign > 0 else negate_items(items)
        tables, item_lists, length, merged_length = self.strata.get(number, _EMPTY_STRATUM)
        length += len(items)
        unmerged_length = length - merged_length
        if unmerged_length * items[0].nbytes < _MIN_BATCH_BYTES or (
            not tables and 3 * unmerged_length < merged_length
        ):
            item_lists += (items.copy(),)  # a view would keep the entire batch alive
            return [self._plan_replacement(number, Stratum(tables, item_lists, length, merged_length))]
        if tables:
            return self._move_to_tables(number, (*item_lists, items))
        distinct_items = merge_items([*item_lists, items])
        if len(distinct_items) > self.settings.max_list_length:
            return self._move_to_tables(number, (distinct_items,))
        return [self._plan_replacement(number, Stratum.from_distinct_items(distinct_items))]

    def _move_to_tables(self, number: int, item_lists: tuple[np.ndarray, ...] | None = None) -> list[Step]:
        """Plan to empty a stratum's lists into its tables. `item_lists`, if given, replaces those lists."""
        stratum = self.strata.get(number, _EMPTY_STRATUM)
        item_lists = stratum.item_lists if item_lists is None else item_lists
        tables = stratum.tables or (KSet(self.settings), HeavyHitterCounters(self.settings))
        steps = [self._plan_replacement(number, Stratum(tables))]
        if item_lists:
            items = item_lists[0] if len(item_lists) == 1 else np.concatenate(item_lists)
            steps += self._add_to_tables(tables, items)
        return steps

    def _add_to_tables(self, tables: tuple[KSet, HeavyHitterCounters], items: np.ndarray) -> list[Step]:
        kset, heavy_hitters = tables
        blocks = (items[start : start + _BLOCK_SIZE] for start in range(0, len(items), _BLOCK_SIZE))
        return [
            *(partial(self._add_block, kset, block) for block in blocks),
            partial(call_locked, heavy_hitters.lock, heavy_hitters.add_items, items, create_applied_flag()),
        ]

    def _add_block(self, kset: KSet, items: np.ndarray) -> list[Step]:
        indices = compute_bucket_indices(items, self.settings)
        return [
            partial(call_locked, tables.lock, tables.add_items, items, indices, 1, create_applied_flag())
            for tables in (self.cell_counters, kset)
        ]

    def _merge_tables(self, number: int, sources: tuple[KSet, HeavyHitterCounters], sign: int) -> list[Step]:
        pairs = zip(self.strata[number].tables or (), sources, strict=True)
        return [partial(target.merge_tables, source, sign) for target, source in pairs]

    def merge_lists(self) -> None:
        """Leave each stratum either as tables alone or as one list of distinct items."""
        self.redo_log = RedoLog(
            partial(self._move_to_tables, number)
            for number, stratum in self.strata.items()
            if stratum.tables and stratum.item_lists
        )
        self.redo_log.replay()
        for number, stratum in self.strata.items():
            if stratum.length > stratum.merged_length:
                self.strata[number] = Stratum.from_distinct_items(merge_items(stratum.item_lists))
