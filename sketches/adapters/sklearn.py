"""A scikit-learn estimator that supports deletion. Install it with `pip install '.[sklearn]'` in a checkout."""

from collections.abc import Callable
from numbers import Integral
from operator import attrgetter
from typing import Any, Self, TypeGuard

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from sketches.adapters.base import ClusterCount, IncrementalModel, LabelledClustering, validate_parameters
from sketches.clustering.result import Clustering
from sketches.coresets.coreset import Coreset
from sketches.errors import InvalidInputError
from sketches.geography import require_longitude_first
from sketches.locking import InstanceLock, synchronized
from sketches.sketch import Sketch
from sketches.validation import (
    MAX_EFFORT,
    fill_masked_values,
    select_columns,
    validate_coordinates,
    validate_integer,
    validate_weights,
)


class _FittedModel(IncrementalModel):
    """Everything that fitting changes. Lazy solves modify this object, not the estimator's attributes."""

    parameters: tuple[ClusterCount, str]  # n_clusters and objective at the last fit, partial_fit or forget
    # The (n, dim) rows of the last batch until their labels are needed, and then those (n,) labels.
    batch_or_labels: np.ndarray | None = None
    batch_revision = 0  # the sketch's revision after that batch; at any other revision its labels are stale
    init: str | np.ndarray | Callable[..., Any]  # validated
    start_count: int | None  # `n_init`, or None for "auto"

    def _solve(self, parameters: tuple[ClusterCount, str], previous: Clustering | None) -> Clustering:
        seed, effort = self.sketch.settings.seed, 0 if self.start_count is None else 1
        if (previous and len(previous.centers)) or (self.start_count is None and _is_default(self.init)):
            return self.sketch.cluster(*parameters, seed=seed, effort=effort, previous=previous)
        coreset, random_state = self.sketch.coreset(), np.random.RandomState(np.random.MT19937(seed))
        results = (
            coreset.cluster(
                *parameters,
                seed=seed + start,
                effort=effort,
                previous=self._create_initial_centers(coreset, parameters[0], random_state),
            )
            for start in range(self.start_count or 1)
        )
        return min(results, key=attrgetter("cost"))

    def _create_initial_centers(
        self, coreset: Coreset, k: ClusterCount, random_state: np.random.RandomState
    ) -> np.ndarray | None:
        if isinstance(self.init, np.ndarray):
            return self.init
        if _is_default(self.init) or k == "auto" or len(coreset) <= k:
            return None
        if callable(self.init):
            return _validate_centers(
                self.init(coreset.points.copy(), k, random_state=random_state), k, self.sketch
            )
        rows = random_state.choice(len(coreset), k, replace=False, p=coreset.weights / coreset.weights.sum())
        return coreset.get_points(rows)


class SketchClustering(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    """k-median or k-means over rows that are added and removed, in memory that grows with log n.

    >>> model = SketchClustering(1, objective="k-means").partial_fit([[0, 0], [0, 2], [9, 9]])
    >>> model.forget([[9, 9]]).cluster_centers_
    array([[0., 1.]])

    `partial_fit` and `forget` only update the sketch; the centres are computed when they are next needed. A change
    of `n_clusters` or `objective` takes effect at the next `fit`, `partial_fit` or `forget`. Rows are stored as
    float32 if the first rows have that type, and otherwise as float64. Threads may share an estimator.

    Args:
        n_clusters: The number of clusters, or "auto". There are fewer if there are fewer distinct rows.
        objective: "k-median" or "k-means".
        init: The start of the first search: "k-means++", "random", (n_clusters, n_features) centres, or a function
            of the coreset's points, `n_clusters` and `random_state` that returns such centres.
        n_init: The number of full searches, of which the first solve keeps the best. "auto" runs one short search.
        metric, scale, max_k: As for `Sketch`. By default `max_k` is at least `n_clusters`.
        random_state: The seed of the sample and of the search.
    """

    def __init__(
        self,
        n_clusters: int | str = 8,
        *,
        objective: str = "k-median",
        init: Any = "k-means++",
        n_init: int | str = "auto",
        metric: str = "euclidean",
        scale: Any = None,
        max_k: int | None = None,
        random_state: Any = 0,
    ) -> None:
        self.n_clusters = n_clusters
        self.objective = objective
        self.init = init
        self.n_init = n_init
        self.metric = metric
        self.scale = scale
        self.max_k = max_k
        self.random_state = random_state
        self._lock = InstanceLock()

    @synchronized
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, ids: Any = None) -> Self:
        """Discard all rows, add those of `X` and compute the centres.

        Args:
            X: An (n, n_features) dense array or data frame.
            y: Ignored.
            sample_weight: (n,) non-negative weights.
            ids: (n,) integers or strings.

        Raises:
            ValueError: A parameter or an argument is invalid.
        """
        self.__dict__.pop("_model", None)
        rows = self._update_sketch(X, 1, sample_weight, ids)
        self._model.batch_or_labels = self._refresh_solution().predict_labels(rows)
        return self

    @synchronized
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, ids: Any = None) -> Self:
        """Add rows. The arguments and exceptions are those of `fit`."""
        rows = self._update_sketch(X, 1, sample_weight, ids)
        self._model.batch_or_labels = rows.copy()  # the caller may reuse its array
        return self

    @synchronized
    def forget(self, X: Any, y: Any = None, sample_weight: Any = None, *, ids: Any = None) -> Self:
        """Remove rows exactly, given with the values, weights and ids that they were added with.

        The arguments and exceptions are those of `fit`.
        """
        check_is_fitted(self)
        self._update_sketch(X, -1, sample_weight, ids)
        return self

    @synchronized
    def predict(self, X: Any) -> np.ndarray:
        """Return the (n,) labels of the nearest centres of the (n, n_features) rows `X`."""
        return self._refresh_solution().predict_labels(self._validate_rows(X))

    @synchronized
    def transform(self, X: Any) -> np.ndarray:
        """Return the (n, n_clusters) distances from the (n, n_features) rows `X` to the centres."""
        solution = self._refresh_solution()
        return solution.clustering.transform(self._validate_rows(X))[:, solution.label_rows]

    @synchronized
    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the negated cost of the (n, n_features) rows `X`, so that a higher score is better."""
        solution, rows = self._refresh_solution(), self._validate_rows(X)
        space = self._model.sketch.settings.space
        points = Coreset(
            rows, _broadcast_weights(sample_weight, rows), metric=space.metric, scale=space.scale
        )
        return -points.cost(solution.centers, solution.clustering.objective)

    @property
    @synchronized
    def labels_(self) -> np.ndarray:
        """The labels of the rows of the last `fit` or `partial_fit`. `forget` removes this attribute."""
        check_is_fitted(self)
        model = self._model
        if model.batch_or_labels is None or model.batch_revision != model.sketch.revision:
            raise AttributeError("labels_ exists only directly after fit() or partial_fit(): call predict()")
        if model.batch_or_labels.ndim == 2:
            model.batch_or_labels = self._refresh_solution().predict_labels(model.batch_or_labels)
        return model.batch_or_labels

    @labels_.setter
    def labels_(self, labels: Any) -> None:
        self._model.batch_or_labels = np.ravel(labels)

    @property
    @synchronized
    def clustering_(self) -> Clustering:
        """The full result, with sizes, intervals, stable ids and changes."""
        return self._refresh_solution().clustering

    @property
    @synchronized
    def cluster_centers_(self) -> np.ndarray:
        """The (n_clusters, n_features) centres. A label is an index into this array."""
        return self._refresh_solution().centers

    @property
    def inertia_(self) -> float:
        """The estimated cost of all live rows: the sum of distances, which are squared for k-means."""
        return self.clustering_.cost

    @property
    @synchronized
    def sketch_(self) -> Sketch:
        """The sketch, which can be saved or queried."""
        check_is_fitted(self)
        return self._model.sketch

    @property
    def _n_features_out(self) -> int:
        return len(self.clustering_.centers)

    def __sklearn_is_fitted__(self) -> bool:
        return "_model" in vars(self)

    def _refresh_solution(self) -> LabelledClustering:
        check_is_fitted(self)
        return self._model.refresh_solution(self._model.parameters)

    def _validate_rows(self, X: Any, reset: bool = False) -> np.ndarray:
        if not reset and self._is_valid_matrix(X):  # `validate_data` takes longer than a small batch's update
            return X
        return validate_data(self, fill_masked_values(X), reset=reset, dtype=[np.float64, np.float32])

    def _is_valid_matrix(self, X: Any) -> TypeGuard[np.ndarray]:
        return (
            type(X) is np.ndarray
            and X.dtype in (np.float64, np.float32)
            and X.shape[1:] == (self.n_features_in_,)
            and len(X) > 0
            and not hasattr(self, "feature_names_in_")
            and bool(np.isfinite(X).all())
        )

    def _update_sketch(self, X: Any, sign: int, sample_weight: Any, ids: Any) -> np.ndarray:
        is_first = not self.__sklearn_is_fitted__()
        parameters = validate_parameters(self.n_clusters, self.objective)
        rows = self._validate_rows(X, reset=is_first)
        model = self._create_model(rows, parameters[0]) if is_first else self._model
        if sign < 0 and len(rows) > len(model.sketch):
            raise InvalidInputError(
                f"cannot forget {len(rows):,} rows, as only {len(model.sketch):,} are live"
            )
        weights = _broadcast_weights(sample_weight, rows)
        if is_first and weights is not None and not weights.any():
            raise InvalidInputError("every sample weight is zero: give at least one row a positive weight")
        model.sketch.update(rows, sign, ids, weights)
        model.parameters, model.batch_or_labels, model.batch_revision = (
            parameters,
            None,
            model.sketch.revision,
        )
        self._model: _FittedModel = model
        return rows

    def _create_model(self, rows: np.ndarray, k: ClusterCount) -> _FittedModel:
        require_longitude_first(self.metric, list(getattr(self, "feature_names_in_", ())))
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31 - 1)
        options = {"dtype": rows.dtype, "seed": seed, "metric": self.metric, "scale": self.scale}
        model = _FittedModel(rows.shape[1], k, self.max_k, **options)
        model.start_count = (
            None
            if self.n_init == "auto"
            else validate_integer(self.n_init, 'n_init, unless "auto",', 1, MAX_EFFORT)
        )
        model.init = _validate_init(self.init, k, model.sketch, getattr(self, "feature_names_in_", None))
        return model


def _is_default(init: Any) -> bool:
    return isinstance(init, str) and init == "k-means++"


def _validate_init(init: Any, k: ClusterCount, sketch: Sketch, columns: np.ndarray | None) -> Any:
    if k == "auto" and not _is_default(init):
        raise InvalidInputError(
            'n_clusters="auto" chooses its own start: omit init, or give a number of clusters'
        )
    if isinstance(init, str) and init not in ("k-means++", "random"):
        raise InvalidInputError(
            f'init must be "k-means++", "random", an array of centres or a function, not {init!r}'
        )
    if isinstance(init, str) or callable(init):
        return init
    return _validate_centers(select_columns(init, None if columns is None else list(columns)), k, sketch)


def _validate_centers(values: Any, k: ClusterCount, sketch: Sketch) -> np.ndarray:
    centers = validate_coordinates(values, "init", sketch.settings.space, sketch.dim)
    if len(centers) != k:
        raise InvalidInputError(
            f"init has {len(centers)} centres, but n_clusters is {k}: give one for each cluster"
        )
    return centers


def _broadcast_weights(sample_weight: Any, rows: np.ndarray) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = np.full(len(rows), sample_weight) if np.isscalar(sample_weight) else sample_weight
    return validate_weights(weights, "sample_weight", len(rows))
