"""The base class of the insert-only summaries: their validation and their public methods."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, Literal, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from sketches import validation
from sketches.clustering.result import Clustering
from sketches.coresets.coreset import Coreset
from sketches.errors import InvalidInputError
from sketches.geography import require_longitude_first
from sketches.limits import MAX_DENSE_K, MAX_DIM
from sketches.locking import InstanceLock, synchronized
from sketches.redo_log import RedoLog, Step
from sketches.space import create_space

MAX_VALUES = 1 << 28  # the limit on size times dim
_CHUNK_VALUES = 1 << 17  # a batch is converted in chunks that fit in the CPU cache


class Summary(ABC):
    """A summary of a stream of insertions.

    Threads may share a summary; their calls run one at a time. If an exception such as `KeyboardInterrupt` stops
    `insert`, the summary holds the first `len` rows that it was given.

    Args:
        dim: The number of coordinates in a point.
        size: The maximum number of points in the coreset. Up to this number, the coreset is the data.
        max_k: The largest cluster count that will be requested.
        seed: The same seed and batches give the same summary.
        metric, scale, columns: As for `Sketch`.

    Raises:
        InvalidInputError: An option is out of range.
    """

    method: ClassVar[str]

    def __init__(
        self,
        dim: int,
        *,
        size: int = 5000,
        max_k: int = 20,
        seed: int = 0,
        metric: str = "euclidean",
        scale: ArrayLike | None = None,
        columns: Sequence[str] | None = None,
    ) -> None:
        self.dim = validation.validate_integer(dim, "dim", 1, MAX_DIM)
        self.max_k = validation.validate_integer(max_k, "max_k", 1, MAX_DENSE_K)
        self.size = validation.validate_integer(size, "size", max(self.max_k, 2), MAX_VALUES // self.dim)
        self.seed = validation.validate_integer(seed, "seed", 0)
        self.space = create_space(self.dim, metric, scale)
        self.columns = validation.validate_column_names(columns, self.dim)
        require_longitude_first(metric, self.columns)
        self.count = 0
        self._lock, self._redo_log = InstanceLock(), RedoLog()
        self._rng = np.random.default_rng(self.seed)
        self._initialize_state()
        self._rng_state, self._is_rng_saved = self._rng.bit_generator.state, True

    @synchronized
    def insert(self, X: Any, weights: ArrayLike | None = None) -> None:
        """Add the (n, dim) points `X`, with (n,) non-negative `weights`.

        Raises:
            InvalidInputError: An argument or one of its rows is invalid. No row is applied.
        """
        rows = validation.as_matrix(validation.select_columns(X, self.columns), "X", self.dim)
        row_weights = None if weights is None else validation.validate_weights(weights, "weights", len(rows))
        chunk_size = max(_CHUNK_VALUES // self.dim, 1)
        starts = range(0, len(rows), chunk_size)
        for start in starts:
            chunk = validation.validate_coordinates(
                rows[start : start + chunk_size], "X", self.space, self.dim, start
            )
        if not self.columns and (names := validation.get_column_names(X)):
            require_longitude_first(self.space.metric, names)
            self.columns = names
        self._redo_log.replay()
        for start in starts:
            if len(starts) > 1:
                chunk = np.array(rows[start : start + chunk_size], np.float64, order="C")
            count = self.count + len(chunk)
            if row_weights is None:
                chunk_weights = np.ones(len(chunk))
            elif not (chunk_weights := row_weights[start : start + chunk_size]).all():
                chunk, chunk_weights = chunk[chunk_weights > 0], chunk_weights[chunk_weights > 0]
            self._redo_log, self.count = RedoLog([partial(self._add_rows, chunk, chunk_weights)]), count
            self._redo_log.replay()

    def delete(self, *_: Any, **__: Any) -> NoReturn:
        """Raise `InvalidInputError`, because a summary cannot delete points."""
        raise InvalidInputError(f"{self.method} is insert-only, so it cannot delete points; use a Sketch")

    @synchronized
    def coreset(self) -> Coreset:
        """Return at most `size` weighted points that represent all inserted points."""
        self._redo_log.replay()
        return self._build_coreset()

    def cluster(
        self, k: int | Literal["auto"] | None = None, objective: str = "k-median", **options: Any
    ) -> Clustering:
        """Return `coreset().cluster(k, objective, **options)`."""
        return self.coreset().cluster(k, objective, **options)

    def __len__(self) -> int:
        return self.count

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.count:,} points: dim={self.dim}, size={self.size}>"

    @property
    def _coreset_options(self) -> dict[str, Any]:
        space = self.space
        return {"metric": space.metric, "scale": space.scale, "columns": self.columns, "max_k": self.max_k}

    def _rewind_rng(self) -> np.random.Generator:
        """Return the generator at its saved state, so that a retried planning step draws the same numbers."""
        if not self._is_rng_saved:
            self._rng.bit_generator.state = self._rng_state
        self._is_rng_saved = False
        return self._rng

    def _save_rng(self) -> None:
        """Save the generator's state. This writing step must follow each planning step that draws numbers."""
        self._rng_state, self._is_rng_saved = self._rng.bit_generator.state, True

    @abstractmethod
    def _initialize_state(self) -> None:
        """Allocate the empty summary."""

    @abstractmethod
    def _add_rows(self, rows: np.ndarray, weights: np.ndarray) -> list[Step]:
        """Return the redo log steps that add validated rows in the user's units, with positive weights."""

    @abstractmethod
    def _build_coreset(self) -> Coreset:
        """Return the coreset, which must not share memory with the summary."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The size of the summary's arrays, in bytes."""
