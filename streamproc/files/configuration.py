"""Stream configurations built from inferred settings. `cluster` and `init` share this, and so choose alike."""

from collections.abc import Mapping
from typing import Any

from sketches.dynamic.settings import MIN_WIDE_DIM, create_settings, is_wide
from sketches.limits import AUTO_MAX_K
from streamproc.config import Config, make_config
from streamproc.config_tables import DEFAULT_K
from streamproc.errors import ConfigError
from streamproc.files.inference import InferredSettings, SettingOverrides
from streamproc.protocol import QueryOptions, SolverOptions

# A sketch's memory grows with `max_k`, so a larger one must be requested.
MAX_INFERRED_MAX_K = 256
MAX_INFERRED_COMPACT_SIZE = 1 << 22  # dim × max_k

type SettingsDocument = dict[str, Any]


def build_settings_document(
    name: str, inferred: InferredSettings, overrides: SettingOverrides, query: QueryOptions
) -> SettingsDocument:
    """Return the settings of the stream `name`, shaped like its TOML file, for a sketch that can answer `query`."""
    solver_options = {field: getattr(query, field) for field in SolverOptions.__struct_fields__}
    k = solver_options["k"] = len(query.centers) if query.centers else query.k
    if not isinstance(k, int):
        k = AUTO_MAX_K if k or query.opening_cost else 0
    points = {
        **({"columns": inferred.columns} if inferred.columns else {"dim": inferred.dim}),
        **inferred.points,
        **_choose_table_sizes(inferred.dim, max(DEFAULT_K, k, *query.curve or ()), overrides),
        "store_ids": _choose_id_bytes(inferred, overrides, query),
        "seed": overrides.seed,
        "method": overrides.method,
        "project": overrides.project,
    }
    records = {
        "timestamp": overrides.timestamp,
        "where": overrides.where,
        "delete_when": overrides.delete_when,
    }
    return {
        "name": name,
        "mode": inferred.mode,
        "window": overrides.window,
        "key_by": overrides.key_by,
        "records": records,
        "points": _drop_unset(points),
        "clustering": _drop_unset(solver_options),
    }


def _choose_table_sizes(dim: int, k: int, overrides: SettingOverrides) -> dict[str, object]:
    """Return the settings `max_k` and `compact` for up to `k` clusters."""
    stored_dim, max_k, compact = overrides.project or dim, overrides.max_k or k, overrides.compact
    if compact is None and overrides.uses_strata:
        compact = is_wide(stored_dim, max_k) or (stored_dim >= MIN_WIDE_DIM and max_k > MAX_INFERRED_MAX_K)
    limit = max(MAX_INFERRED_COMPACT_SIZE // stored_dim if compact else 0, MAX_INFERRED_MAX_K)
    return {"max_k": overrides.max_k or min(k, limit), "compact": compact or None}


def _choose_id_bytes(
    inferred: InferredSettings, overrides: SettingOverrides, query: QueryOptions
) -> int | None:
    """Store ids if they add little to the size of a point, or if the query lists points."""
    if overrides.store_ids is not None:
        return overrides.store_ids or None
    lists_points = query.typical or query.isolated or query.outliers
    is_useful = inferred.dim >= max(MIN_WIDE_DIM, inferred.id_bytes) or lists_points
    return inferred.id_bytes or None if is_useful and overrides.uses_strata else None


def build_config(document: SettingsDocument) -> Config:
    """Validate `document`, including the settings that only the sketch checks.

    Raises:
        ConfigError: If a setting is invalid.
    """
    config = make_config(document, "the options")
    try:
        create_settings(**config.get_sketch_options())
    except ValueError as error:
        raise ConfigError(f"the options: {error}") from None
    return config


def _drop_unset(table: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in table.items() if value is not None}
