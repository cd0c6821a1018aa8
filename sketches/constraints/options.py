"""The constraint options of a query, and their validation. Clients import this module, so it avoids numba."""

from dataclasses import dataclass, fields
from numbers import Integral, Real

from numpy.typing import ArrayLike

from sketches.errors import InfeasibleConstraintsError, InvalidInputError, ProblemTooLargeError
from sketches.validation import MAX_WEIGHT

DEFAULT_FAIRNESS_TOLERANCE = 0.02
MAX_BALANCED_K = 1000  # under size bounds or fairness, whose labelling rule takes k³ operations
_INCOMPATIBLE_OPTIONS = {
    "opening_cost": ("outliers", "min_size", "max_size", "fair", "k-center"),
    "k-center": ("max_size", "fair"),
    'k="auto"': ("outliers", "min_size", "max_size", "fair", "fixed", "candidates", "opening_cost"),
}


@dataclass(frozen=True, eq=False)
class Constraints:
    """The constraint parameters of `Coreset.cluster`, which documents them, as the caller passed them."""

    outliers: float = 0
    min_size: float | None = None
    max_size: float | None = None
    fair: float | None = None
    fixed: ArrayLike | None = None
    candidates: ArrayLike | None = None
    opening_cost: float | None = None

    @property
    def active_names(self) -> list[str]:
        """The names of the options that constrain the result."""

        def is_active(name: str, value: object) -> bool:
            is_zero = name in ("outliers", "min_size") and isinstance(value, Real) and value == 0
            return not (value is None or value is False or is_zero)

        return [field.name for field in fields(self) if is_active(field.name, getattr(self, field.name))]

    @property
    def fairness_tolerance(self) -> float | None:
        """The value of `fair` as a number, or None if fairness is not required."""
        if self.fair is None or self.fair is False:
            return None
        return DEFAULT_FAIRNESS_TOLERANCE if self.fair is True else float(self.fair)

    def validate_options(self, k: int | str | None, objective: str) -> None:
        """Check everything that does not depend on the points.

        Raises `InvalidInputError` for an invalid value or an unsupported combination, and
        `ProblemTooLargeError` if `k` exceeds MAX_BALANCED_K under size bounds or fairness.
        """
        active = self.active_names
        for name in ("outliers", "min_size", "max_size", "opening_cost"):
            value, maximum = getattr(self, name), MAX_WEIGHT**5 if name == "opening_cost" else MAX_WEIGHT
            if name in active and not (_is_number(value) and 0 < value <= maximum):
                raise InvalidInputError(f"{name} must be a finite number above 0, not {value!r}")
        if "fair" in active and not (
            self.fair is True or (_is_number(self.fair) and 0 < (self.fair or 0) < 1)
        ):
            raise InvalidInputError(
                f"fair is a tolerance between 0 and 1, such as 0.02 for 2 percentage points, not {self.fair!r}"
            )
        if self.max_size and (self.min_size or 0) > self.max_size:
            raise InvalidInputError(
                f"min_size={self.min_size:,} is above max_size={self.max_size:,}: swap or change them"
            )
        requested = [*active, objective, *(['k="auto"'] if isinstance(k, str) and k == "auto" else [])]
        for name, incompatible in _INCOMPATIBLE_OPTIONS.items():
            if name in requested and (conflicts := [other for other in incompatible if other in requested]):
                raise InvalidInputError(
                    f"no solver supports {name} together with {conflicts[0]}: omit one of them"
                )
        if k is None and "opening_cost" not in active:
            raise InvalidInputError(
                "k is missing: pass the number of clusters, or an opening_cost that determines it"
            )
        if isinstance(k, Integral) and not isinstance(k, bool):
            if int(k) > MAX_BALANCED_K and {"min_size", "max_size", "fair"} & set(active):
                raise ProblemTooLargeError(
                    f"size bounds and fairness support a k of up to {MAX_BALANCED_K:,}, not {k}: lower k"
                )
            candidate_count = None if self.candidates is None else _count_rows(self.candidates)
            self.validate_site_counts(int(k), _count_rows(self.fixed), candidate_count)

    def validate_site_counts(self, k: int, fixed_count: int, candidate_count: int | None) -> None:
        """Raise `InvalidInputError` unless the fixed centres and candidates can make up exactly `k` centres."""
        if k < fixed_count:
            raise InvalidInputError(
                f"k = {k} counts the {fixed_count} fixed centres too: use a k of at least {fixed_count}"
            )
        if candidate_count is not None and self.opening_cost is None and k > fixed_count + candidate_count:
            raise InvalidInputError(
                f"k = {k}, but there are only {candidate_count} distinct candidates and {fixed_count} fixed "
                "centres: add candidates, or lower k"
            )

    def validate_total_weight(self, k: int | None, total_weight: float) -> None:
        """Raise `InfeasibleConstraintsError` if `k` clusters of `total_weight` cannot meet the constraints.

        `total_weight` is the number of points, unless they have weights.
        """
        inlier_weight, tolerance = total_weight - (self.outliers or 0), 1e-9 * total_weight
        if total_weight and inlier_weight <= tolerance:
            raise InfeasibleConstraintsError(
                f"outliers={self.outliers:,} would leave none of {total_weight:,.10g} points: lower it"
            )
        if k and self.max_size and k * self.max_size < inlier_weight - tolerance:
            raise InfeasibleConstraintsError(
                f"{k} clusters of max_size={self.max_size:,} hold {k * self.max_size:,.10g}, but "
                f"{inlier_weight:,.10g} points must be assigned: raise max_size to {inlier_weight / k:,.10g} "
                "or more, or raise k"
            )
        if k and self.min_size and k * self.min_size > total_weight + tolerance:
            raise InfeasibleConstraintsError(
                f"{k} clusters of min_size={self.min_size:,} need {k * self.min_size:,.10g} points, but there "
                f"are {total_weight:,.10g}: lower min_size to {total_weight / k:,.10g} or less, or lower k"
            )


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _count_rows(rows: object) -> int:
    return len(rows) if hasattr(rows, "__len__") else 0
