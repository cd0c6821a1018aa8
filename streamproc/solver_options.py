"""Defaults and validation of solver options. Nothing here depends on the data."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from sketches.errors import InfeasibleConstraintsError, InvalidInputError, ProblemTooLargeError
from streamproc.errors import ConfigError, InvalidQueryError
from streamproc.protocol import CONSTRAINT_FIELDS, SITE_FIELDS, QueryOptions, SolverOptions

# The limit on k × dim. A record holds each coordinate twice, in `center` and `representative`, in up to 25 bytes.
MAX_PUBLISHED_COORDINATES = 65_536 * 1_536


def get_solver_arguments(options: SolverOptions) -> dict[str, Any]:
    """Return the options that are set, as keyword arguments of `Coreset.cluster`.

    The values 0, false and [] disable a constraint, so they are omitted.
    """
    return {name: value for name in SolverOptions.__struct_fields__ if (value := getattr(options, name))}


def get_constraints(options: SolverOptions) -> dict[str, Any]:
    """Return the solver arguments other than `k` and `objective`."""
    return {name: value for name, value in get_solver_arguments(options).items() if name in CONSTRAINT_FIELDS}


def apply_defaults(
    options: QueryOptions, defaults: SolverOptions, column_indices: Sequence[int] = ()
) -> QueryOptions:
    """Return `options` with each omitted option taken from `defaults`, unless the two conflict.

    Args:
        options: The options of a query.
        defaults: The [clustering] settings.
        column_indices: The columns that the query selects, if any. Inherited sites are reduced to them.
    """
    inherited = get_solver_arguments(defaults)
    if options.unconstrained or options.centers:
        inherited = {name: value for name, value in inherited.items() if name not in CONSTRAINT_FIELDS}
    if options.centers or options.opening_cost:
        inherited.pop("k", None)
    if options.group is not None:
        inherited.pop("fair", None)  # fairness needs at least two groups
    for name in SITE_FIELDS:
        if column_indices and name in inherited:
            inherited[name] = tuple(
                tuple(site[index] for index in column_indices) for site in inherited[name]
            )
    return replace(options, **{name: inherited[name] for name in inherited if getattr(options, name) is None})


def validate_options(options: SolverOptions, dim: int | None = None, grouped: bool = True) -> None:
    """Check for options that no data could satisfy.

    Args:
        options: The options, with defaults applied.
        dim: The number of coordinates of a point, if it is known.
        grouped: Whether the points have groups.

    Raises:
        InvalidQueryError: The options conflict with each other, with `dim` or with `grouped`.
    """
    constraints = get_constraints(options)
    if "fair" in constraints and not grouped:
        raise InvalidQueryError(
            "fair needs each point's group; name its column with --group, or `group` under [points]"
        )
    for name in SITE_FIELDS:
        if dim and (invalid_lengths := {len(site) for site in constraints.get(name, ())} - {dim}):
            raise InvalidQueryError(
                f"a site in {name} has {min(invalid_lengths)} coordinates, but the points have {dim}"
            )
    if constraints or options.objective == "k-center":
        from sketches.constraints.options import Constraints  # loads NumPy, which most clients never need

        try:
            Constraints(**constraints).validate_options(options.k, options.objective or "k-median")
        except (InvalidInputError, InfeasibleConstraintsError, ProblemTooLargeError) as error:
            raise InvalidQueryError(str(error)) from None


def validate_record_size(k: int | str | None, dim: int) -> None:
    """Raise `ConfigError` if `k` centres of `dim` coordinates are too many to publish."""
    if isinstance(k, int) and k > (max_k := MAX_PUBLISHED_COORDINATES // dim):
        raise ConfigError(
            f"{k:,} centres of {dim:,} coordinates are too many to publish; choose a k of at most {max_k:,}"
        )
