"""The result of a solver, and the rule by which it labels points."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from sketches.clustering import result_table
from sketches.clustering.distances import build_tiles, fill_squared_distances
from sketches.clustering.identity import Change
from sketches.clustering.prediction import find_nearest_centers, find_nearest_labels
from sketches.errors import InvalidInputError
from sketches.hashing import compute_tags
from sketches.space import Space
from sketches.threads import call_with_threads
from sketches.validation import (
    as_matrix,
    embed_points,
    encode_groups,
    get_objective_power,
    select_columns,
    validate_coordinates,
)

if TYPE_CHECKING:  # annotations quote these names, since help() and inspect.signature evaluate them
    import faiss
    import pandas as pd
    from matplotlib.axes import Axes

BLOCK_SIZE = 1 << 18  # coordinates or distances in memory at a time
FIBONACCI_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ / golden ratio: spreads consecutive ids evenly
UNKNOWN_GROUP = -1


class Tie(NamedTuple):
    """How to divide points that cost the same at several centres, such as many orders at one address.

    A point belongs to the tie if its cost plus offset at each of `clusters` is within `margin` of its minimum.
    """

    group: int  # the row of `Clustering.offsets`
    clusters: tuple[int, ...]  # indices of centres
    weights: tuple[float, ...]  # the weight that each of those clusters receives
    margin: float


def mask_beyond_radius(distances: np.ndarray, radius: float) -> np.ndarray:
    """Replace the (n, m) `distances` above `radius` with infinity, except each row's minimum."""
    return np.where(distances <= np.maximum(distances.min(axis=1, keepdims=True), radius), distances, np.inf)


def select_offsets(offsets: np.ndarray, group_indices: np.ndarray) -> np.ndarray:
    """Return the (n, m) rows of `offsets` for the (n,) `group_indices`. UNKNOWN_GROUP gets the mean row."""
    return np.vstack([offsets, offsets.mean(axis=0)])[group_indices]


@dataclass(frozen=True, eq=False, repr=False)
class Clustering:
    """m centres, ordered by id. m is k, or less if there were fewer than k distinct points."""

    centers: np.ndarray  # (m, dim)
    ids: np.ndarray  # (m,) the label of each cluster
    sizes: np.ndarray  # (m,) the weight assigned to each centre
    size_intervals: np.ndarray  # (m, 2) confidence intervals for the sizes on the full data
    mean_distances: np.ndarray  # (m,) from a cluster's points to its centre, under any objective
    representatives: np.ndarray  # (m, dim) an input point from each cluster
    cost: float
    cost_interval: tuple[float, float]  # a confidence interval for the cost of these centres on the full data
    objective: str
    exact: bool  # whether sizes and cost were computed on the full data
    changes: list[Change]  # since the previous result
    next_id: int  # greater than every id used so far
    warnings: list[str]
    space: Space = Space()  # noqa: RUF009
    columns: tuple[str, ...] | None = None
    representative_ids: np.ndarray | None = None  # (m,) the id of each representative, if the points have ids
    fitted: bool = True  # False if the centres were given, as to `Coreset.evaluate`
    threads: int | None = None  # the most threads that labelling uses, or None for the default; not saved
    # The remaining fields are set only under constraints.
    outliers: np.ndarray | None = None  # (z, dim) the excluded points, farthest first
    outlier_weights: np.ndarray | None = None  # (z,) the excluded weight of each
    outlier_ids: np.ndarray | None = None  # (z,) the id of each
    opening_cost: float = 0.0  # the part of `cost` that is charged for opening centres
    offsets: np.ndarray | None = None  # (1, m) or (groups, m), added to a point's costs when it is labelled
    ties: tuple[Tie, ...] = ()  # how points are divided when their costs plus offsets are equal
    group_names: tuple[str, ...] | None = None
    shares: np.ndarray | None = None  # (m, groups) each group's fraction of each cluster
    share_errors: np.ndarray | None = None  # (m, groups) two standard errors of `shares`

    def __repr__(self) -> str:
        return f"<Clustering: {self._format_summary()}>"

    def _repr_html_(self) -> str:
        return result_table.format_html(self._format_summary(), self._build_table(), self.warnings)

    def _format_summary(self) -> str:
        count, dim = self.centers.shape
        accuracy = "exact" if self.exact else "{:,.6g} to {:,.6g}".format(*self.cost_interval)
        return (
            f"{count:,} cluster{'s' * (count != 1)}, weight={self.sizes.sum():,.10g}, dim={dim}, "
            f"{self.objective} cost={self.cost:,.6g} ({accuracy})"
        )

    def _build_table(self) -> dict[str, np.ndarray]:
        table = {"cluster": self.ids, "size": self.sizes}
        table |= {"size_low": self.size_intervals[:, 0], "size_high": self.size_intervals[:, 1]}
        table["mean_distance"] = self.mean_distances
        if self.representative_ids is not None:
            table["representative_id"] = self.representative_ids
        names = result_table.name_center_columns(self.columns, self.centers.shape[1], list(table))
        return table | dict(zip(names, self.centers.T, strict=True))

    def to_frame(self) -> "pd.DataFrame":  # noqa: UP037
        """Return a pandas frame of each cluster's size, mean distance and centre, indexed by cluster id."""
        import pandas as pd

        return pd.DataFrame(self._build_table()).set_index("cluster")

    def to_faiss(self) -> "faiss.IndexIVFFlat":  # noqa: UP037
        """Return a trained, empty faiss index whose inverted list i has the centre in row i of `centers`.

        Under the cosine metric it searches by inner product, so add and query unit vectors.

        Raises `InvalidInputError` if there are no centres, or faiss cannot measure this clustering's distances.
        """
        import faiss

        if self.space not in (Space("euclidean"), Space("cosine")) or not len(self.centers):
            raise InvalidInputError(
                "a faiss index needs at least one centre, and the euclidean or cosine metric without `scale` or "
                "`project`: cluster a sketch of the vectors as faiss will store them"
            )
        count, dim = self.centers.shape
        metric = faiss.METRIC_INNER_PRODUCT if self.space.spherical else faiss.METRIC_L2
        quantizer = faiss.IndexFlat(dim, metric)
        quantizer.add(self.space.embed(self.centers).astype(np.float32))
        return faiss.IndexIVFFlat(quantizer, dim, count, metric)

    def plot(self, data: Any = None, *, ax: "Axes | None" = None) -> "Axes":  # noqa: UP037
        """Draw the centres with Matplotlib, and return the axes. Over two dimensions are projected to a plane.

        data: the points to draw under the centres: a sketch, table, coreset, (n, dim) array or data frame.
        ax: the axes to draw on. The default is those of a new pyplot figure.

        Raises `InvalidInputError` if `data` is invalid.
        """
        from sketches.plotting.figure import draw_clusters
        from sketches.plotting.layout import Dots

        dots, data = None, data.coreset() if callable(getattr(data, "coreset", None)) else data
        if isinstance(points := getattr(data, "stored_points", None), np.ndarray):
            dots = Dots(points, data.weights, data.groups)
        elif data is not None:
            dim = self.centers.shape[1]
            points = validate_coordinates(select_columns(data, self.columns), "data", self.space, dim)
            dots = Dots(points, np.ones(len(points)))
        return draw_clusters(self, dots, ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the clustering to `path` atomically. It contains real points, so only the owner can read the file.

        Raises `OSError` if the file cannot be written. An existing file at `path` is then unchanged.
        """
        from sketches.clustering.result_file import write_fields

        write_fields(path, vars(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Return the clustering that `save` wrote to `path`.

        Raises `CorruptDataError` if the file is damaged or has another format, and `OSError` if it is unreadable.
        """
        from sketches.clustering.result_file import read_fields

        fields = read_fields(path)
        fields["changes"] = list(map(Change._make, fields["changes"]))
        fields["ties"] = tuple(map(Tie._make, fields["ties"]))
        return cls(**fields)

    def predict(
        self, X: ArrayLike, groups: ArrayLike | None = None, ids: ArrayLike | None = None
    ) -> np.ndarray:
        """Return the (n,) cluster ids of the rows of `X`. The parameters and exceptions are those of `assign`."""
        if self.offsets is not None:
            return self.assign(X, groups, ids)[0]
        return self.ids[
            call_with_threads(self.threads, find_nearest_labels, *self._validate_rows(X), self.space)
        ]

    def assign(
        self, X: ArrayLike, groups: ArrayLike | None = None, ids: ArrayLike | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's cluster id and its distance to that centre, in the metric's units, as (n,) arrays.

        A row goes to the nearest centre, unless sizes or shares were constrained. Then it goes to the centre with
        the lowest cost plus offset, and tied rows are divided in the proportions of `ties`.

        X: an (n, dim) array or a data frame.
        groups: (n,) group labels. A fair clustering requires them.
        ids: (n,) point ids, which give a tied row the same label in every call. Without them, tied rows are
            divided in the order of this call.

        Raises `InvalidInputError` if an argument is invalid, `groups` is required, or there are no centres.
        """
        rows, centers = self._validate_rows(X)
        if self.offsets is not None:
            return self._assign_with_offsets(rows, centers, self.offsets, groups, ids)
        labels, distances = call_with_threads(self.threads, find_nearest_centers, rows, centers, self.space)
        return self.ids[labels], distances

    def transform(self, X: ArrayLike) -> np.ndarray:
        """Return the (n, m) distances from the rows of `X` to the centres, in the metric's units.

        Raises `InvalidInputError` if `X` is not a valid (n, dim) array or data frame, or there are no centres.
        """
        rows, centers = self._validate_rows(X)
        distances = np.empty((len(rows), len(centers)))
        for span, block_distances in self._iterate_distances(rows, centers):
            distances[span] = block_distances
        return distances

    def _assign_with_offsets(
        self,
        rows: np.ndarray,
        centers: np.ndarray,
        offsets: np.ndarray,
        groups: ArrayLike | None,
        ids: ArrayLike | None,
    ) -> tuple[np.ndarray, np.ndarray]:
        group_indices = self._find_group_indices(offsets, groups, len(rows))
        labels, tie_indices = np.empty(len(rows), np.int64), np.full(len(rows), -1)
        distances, power = np.empty(len(rows)), get_objective_power(self.objective)
        for span, block in self._iterate_distances(rows, centers):
            costs = mask_beyond_radius(block, self.cost) if self.objective == "k-center" else block**power
            adjusted_costs = costs + select_offsets(offsets, group_indices[span])
            labels[span] = adjusted_costs.argmin(axis=1)
            distances[span] = block[np.arange(len(block)), labels[span]]
            if self.ties:
                tie_indices[span] = _match_ties(self.ties, adjusted_costs, group_indices[span])
        if len(tied_rows := np.flatnonzero(tie_indices >= 0)):
            tags = compute_tags(ids, len(rows))
            for tie_index in np.unique(tie_indices[tied_rows]):
                members = tied_rows[tie_indices[tied_rows] == tie_index]
                labels[members] = _divide_tie(self.ties[tie_index], tags[members])
            for span, block in self._iterate_distances(rows[tied_rows], centers):
                distances[tied_rows[span]] = block[np.arange(len(block)), labels[tied_rows[span]]]
        return self.ids[labels], distances

    def _find_group_indices(
        self, offsets: np.ndarray, groups: ArrayLike | None, row_count: int
    ) -> np.ndarray:
        """Return each row's index into `offsets`, or UNKNOWN_GROUP for a group that was not in the sample."""
        if len(offsets) == 1 or self.group_names is None:
            return np.zeros(row_count, np.int64)
        if groups is None:
            raise InvalidInputError(
                "a fair clustering labels points by group: pass each row's group as groups="
            )
        names, codes = encode_groups(groups, row_count)
        index_by_name = {name: index for index, name in enumerate(self.group_names)}
        return np.array([index_by_name.get(name, UNKNOWN_GROUP) for name in names], np.int64)[codes]

    def _validate_rows(self, X: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return `X` as a matrix, whose values are validated block by block later, and the embedded centres."""
        dim = self.centers.shape[1]
        rows = as_matrix(X if self.columns is None else select_columns(X, self.columns), "X", dim)
        if len(rows) and not len(self.centers):
            raise InvalidInputError(
                "this clustering has no centres to label X with; insert points and cluster again"
            )
        return rows, embed_points(self.centers, "centers", self.space, dim)

    def _iterate_distances(self, rows: np.ndarray, centers: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        block_rows = max(BLOCK_SIZE // max(centers.shape), 64)
        for start in range(0, len(rows), block_rows):
            span = slice(start, start + block_rows)
            points = embed_points(rows[span], "X", self.space, rows.shape[1], start)
            squared = np.empty((len(centers), len(points)))
            fill_squared_distances(build_tiles(points), centers, squared)
            yield span, self.space.convert_squared_distances(squared).T


def _match_ties(ties: Sequence[Tie], adjusted_costs: np.ndarray, group_indices: np.ndarray) -> np.ndarray:
    """Return the index of the first tie that contains each row of the (n, m) costs plus offsets, or -1."""
    tie_indices = np.full(len(adjusted_costs), -1)
    gaps = adjusted_costs - adjusted_costs.min(axis=1, keepdims=True)
    rows = np.flatnonzero((gaps <= max(tie.margin for tie in ties)).sum(axis=1) > 1)
    for tie_index, tie in enumerate(ties):
        if not len(rows):
            break
        is_tied = (gaps[rows[:, None], tie.clusters] <= tie.margin).all(axis=1)
        is_member = is_tied & (group_indices[rows] == tie.group)
        tie_indices[rows[is_member]], rows = tie_index, rows[~is_member]
    return tie_indices


def _divide_tie(tie: Tie, tags: np.ndarray) -> np.ndarray:
    """Return a centre index for each tied row: by its id's tag, or by its rank among the rows whose tag is 0."""
    quantiles = (tags * FIBONACCI_MULTIPLIER >> np.uint64(11)) / 2**53
    rows_without_id = np.flatnonzero(tags == 0)
    quantiles[rows_without_id] = (np.arange(len(rows_without_id)) + 0.5) / len(rows_without_id)
    cumulative = np.cumsum(tie.weights)
    return np.array(tie.clusters)[np.searchsorted(cumulative[:-1], quantiles * cumulative[-1], side="right")]
