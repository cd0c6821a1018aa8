"""A River clusterer that supports deletion. Install it with `pip install '.[river]'` in a checkout."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from river import base

from sketches.adapters.base import IncrementalModel, LabelledClustering, validate_parameters
from sketches.dynamic.settings import MAX_WEIGHT, MIN_WEIGHT
from sketches.errors import InvalidInputError
from sketches.geography import require_longitude_first
from sketches.locking import InstanceLock, call_locked, synchronized
from sketches.space import MAX_COORDINATE

BUFFER_VALUES = 1 << 14

type Features = Mapping[Any, Any]


class SketchClusterer(base.Clusterer):
    """k-median or k-means over samples that are added and removed, in memory that grows with log n.

    Threads may share a clusterer. Every method raises `InvalidInputError` for a sample with missing, unexpected
    or non-numeric features, and then changes nothing.

    Parameters
    ----------
    n_clusters
        The number of clusters, or "auto".
    objective
        "k-median" or "k-means".
    features
        The features to use; other features are then ignored. By default, every sample must have exactly the
        features of the first sample.
    metric
        As for `Sketch`. For "haversine", give `features` as longitude, then latitude.
    max_k
        As for `Sketch`. By default it is at least `n_clusters`.
    refresh
        A prediction solves again once this fraction of the live samples has changed. With 0, any change counts.
    seed
        The seed of the sample and of the search.

    Examples
    --------
    >>> model = SketchClusterer(1, objective="k-means")
    >>> for x in (1, 3, 50):
    ...     model.learn_one({"x": x})
    >>> model.forget_one({"x": 50})
    >>> model.centers
    {0: {'x': 2.0}}
    """

    def __init__(
        self,
        n_clusters: int | str = 5,
        objective: str = "k-median",
        features: Sequence[Hashable] | None = None,
        metric: str = "euclidean",
        max_k: int | None = None,
        refresh: float = 0.01,
        seed: int = 0,
    ) -> None:
        if metric == "haversine" and features is None:
            raise InvalidInputError(
                'metric="haversine" requires features in the order longitude, latitude: give features=("lon", "lat")'
            )
        require_longitude_first(metric, None if features is None else [str(name) for name in features])
        self.n_clusters = n_clusters
        self.objective = objective
        self.features = features
        self.metric = metric
        self.max_k = max_k
        self.refresh = refresh
        self.seed = seed
        self._lock = InstanceLock()
        self._names: tuple[Hashable, ...] = ()
        self._model: IncrementalModel | None = None
        # The coordinates, weight and sign of each buffered sample. Appending is atomic and needs no lock.
        self._buffer: list[float] = []
        self._flush_revision: int | None = None  # the sketch's revision at the start of an unfinished flush

    @property
    def _mutable_attributes(self) -> set[str]:
        return {"n_clusters", "objective", "refresh"}

    def learn_one(self, x: Features, w: float = 1.0) -> None:
        """Add the sample `x`, a mapping from feature names to numbers, with the weight `w`."""
        self._update_one(x, w, 1)

    def forget_one(self, x: Features, w: float = 1.0) -> None:
        """Remove a sample exactly, given with the values and weight that it was added with."""
        self._update_one(x, w, -1)

    def learn_many(self, X: Any, w: Any = None) -> None:
        """Add the rows of the pandas or polars frame `X`, with (n,) weights `w`."""
        self._update_many(X, w, 1)

    def forget_many(self, X: Any, w: Any = None) -> None:
        """Remove the rows of a frame exactly, given with the values and weights that they were added with."""
        self._update_many(X, w, -1)

    def predict_one(self, x: Features) -> int:
        """Return the label of the centre nearest to `x`, or 0 if there are no centres."""
        solution = self._refresh_solution(self.refresh)
        return int(solution.predict_labels(np.array([self._extract_row(x)], float))[0]) if solution else 0

    def predict_many(self, X: Any) -> Any:
        """Return the labels of the rows of the frame `X`, as a series of the same library."""
        import narwhals  # the data frame abstraction that River depends on

        solution, frame = self._refresh_solution(self.refresh), narwhals.from_native(X, eager_only=True)
        labels = solution.predict_labels(self._extract_matrix(X)) if solution else np.zeros(len(X), np.int64)
        series = narwhals.new_series("cluster", labels, backend=frame.implementation).to_native()
        return series.set_axis(X.index) if hasattr(X, "index") else series

    @property
    def centers(self) -> dict[int, dict[Hashable, float]]:
        """The centres by label. They are always up to date, regardless of `refresh`."""
        solution = self._refresh_solution(0)
        rows = solution.centers.tolist() if solution else []
        return {label: dict(zip(self._names, row, strict=True)) for label, row in enumerate(rows)}

    def _get_model(self, names: Iterable[Hashable]) -> IncrementalModel:
        """Return the model. The first accepted sample fixes the features; a rejected sample does not."""
        if self._model is None or not (self._model.sketch.revision or self._buffer):
            k, _ = validate_parameters(self.n_clusters, self.objective)
            # Sorted, so that the result does not depend on the order of the first sample's keys.
            self._names = tuple(sorted(names, key=repr) if self.features is None else self.features)
            self._model = IncrementalModel(
                len(self._names), k, self.max_k, seed=self.seed, metric=self.metric
            )
        return self._model

    def _extract_row(self, x: Features) -> list[Any]:
        try:
            row = [x[name] for name in self._names]
        except KeyError as error:
            raise InvalidInputError(f"the feature {error} is missing: give it, or impute it first") from None
        if len(x) != len(row) and self.features is None:
            unexpected = next(name for name in x if name not in self._names)
            raise InvalidInputError(
                f"the feature {unexpected!r} is new: list the features to use in features="
            )
        return row

    def _extract_matrix(self, X: Any) -> np.ndarray:
        return np.stack(self._extract_row({name: np.asarray(X[name]) for name in X.columns}), axis=1)

    @synchronized
    def _update_many(self, X: Any, weights: Any, sign: int) -> None:
        model = self._get_model(X.columns)
        self._finish_flush(model)
        model.sketch.update(self._extract_matrix(X), sign, weights=weights)

    def _update_one(self, x: Features, weight: float, sign: int) -> None:
        model = self._model
        if model is None or not self._buffer:  # this may be the first sample, which creates the model
            model = call_locked(self._lock, self._buffer_first_sample, x, weight, sign)
        else:
            self._buffer_sample(model, x, weight, sign)
        if len(self._buffer) >= BUFFER_VALUES:
            call_locked(self._lock, self._flush_buffer, model)

    def _buffer_first_sample(self, x: Features, weight: float, sign: int) -> IncrementalModel:
        model = self._get_model(x)
        self._buffer_sample(model, x, weight, sign)
        return model

    def _buffer_sample(self, model: IncrementalModel, x: Features, weight: float, sign: int) -> None:
        row = self._extract_row(x)
        # Validate now: in the buffer, an invalid sample would cause the valid ones to be rejected with it.
        try:
            norm = sum(map(abs, map(float, row)))
            is_clearly_valid = norm < MAX_COORDINATE and MIN_WEIGHT <= weight <= MAX_WEIGHT
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidInputError(
                f"features and weights must be numbers ({error}): encode them first"
            ) from None
        if self.metric == "haversine":
            is_clearly_valid = is_clearly_valid and abs(float(row[0])) <= 360 and abs(float(row[1])) <= 90
        elif self.metric == "cosine":
            is_clearly_valid = is_clearly_valid and norm * MAX_COORDINATE > 2 * len(row)
        if not is_clearly_valid:
            for reason in model.sketch.problems(np.array([row], float), weight).values():
                raise InvalidInputError(f"in the features {self._names}, {reason}")
        row += (weight, sign)
        self._buffer.extend(row)

    def _flush_buffer(self, model: IncrementalModel) -> None:
        self._finish_flush(model)
        if self._buffer:
            samples = np.array(self._buffer.copy(), float).reshape(-1, len(self._names) + 2)
            self._flush_revision = model.sketch.revision
            model.sketch.update(samples[:, :-2], samples[:, -1], weights=samples[:, -2])
            self._finish_flush(model)

    def _finish_flush(self, model: IncrementalModel) -> None:
        """Remove from the buffer the samples that the sketch has applied, even if the flush was interrupted."""
        if self._flush_revision is not None:
            value_count = (model.sketch.revision - self._flush_revision) * (len(self._names) + 2)
            self._buffer[:value_count], self._flush_revision = (), None

    @synchronized
    def _refresh_solution(self, tolerance: float) -> LabelledClustering | None:
        """Solve if more than the fraction `tolerance` of the samples has changed. Return None without centres."""
        model = self._model
        if model is None:
            return None
        solution = model.solution
        if solution and len(solution.label_rows):
            buffered_count = len(self._buffer) // (len(self._names) + 2)
            changed_count = model.sketch.revision - solution.revision + buffered_count
            is_recent = changed_count <= tolerance * len(model.sketch)
            if is_recent and solution.parameters == (self.n_clusters, self.objective):
                return solution
        self._flush_buffer(model)
        solution = model.refresh_solution(validate_parameters(self.n_clusters, self.objective))
        return solution if len(solution.label_rows) else None
