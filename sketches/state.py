"""The interface between `Sketch` and the data structure of each method."""

from typing import Protocol, Self

import numpy as np

from sketches.cells.state import CellState
from sketches.coresets.coreset import Coreset
from sketches.dynamic.recovery import recover_coreset
from sketches.dynamic.settings import Settings
from sketches.dynamic.strata import StrataState
from sketches.redo_log import RedoLog, Step


class SketchState(Protocol):
    """A linear summary of signed items.

    `add_items` and `merge_state` are planning steps (see `sketches.redo_log`): they take effect when the caller
    stores them in `redo_log` and replays it. The log must be replayed before any other use of the state.
    """

    settings: Settings
    redo_log: RedoLog

    @property
    def nbytes(self) -> int:
        """The size of the state's arrays, in bytes."""

    def add_items(self, words: np.ndarray, tags: np.ndarray, counts: np.ndarray) -> list[Step]:
        """Return the steps that add items with (n, payload_words) `words`, (n,) `tags` and (n,) `counts`."""

    def merge_state(self, other: Self, sign: int) -> list[Step]:
        """Return the steps that add (`sign` = 1) or subtract (`sign` = -1) a state with equal settings."""

    def build_coreset(self, columns: tuple[str, ...] | None) -> Coreset:
        """Return a coreset of the live points, whose coordinates are named `columns`."""


class SampledState(StrataState):
    """The state of the method "strata": the strata, and the recovery algorithm that decodes them."""

    def build_coreset(self, columns: tuple[str, ...] | None) -> Coreset:
        return recover_coreset(self, columns)


def create_state(settings: Settings) -> SketchState:
    """Return an empty state for `settings.method`."""
    return SampledState(settings) if settings.method == "strata" else CellState(settings)
