"""The check that the id of each event fits the bytes that `store_ids` reserves."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sketches.dynamic.settings import validate_id_bytes
from sketches.limits import describe_long_id
from streamproc.config_tables import PointSettings


def record_long_ids(ids: pa.Array | None, settings: PointSettings, errors: dict[int, str]) -> None:
    """Add the reason to `errors` for each of `ids` that is too long, unless its row has one."""
    if not settings.store_ids or ids is None or pa.types.is_integer(ids.type):
        return
    max_bytes = validate_id_bytes(settings.store_ids)
    lengths = pc.binary_length(ids.cast(pa.large_string())).fill_null(0).to_numpy()
    for row in np.flatnonzero(lengths > max_bytes).tolist():
        errors.setdefault(row, describe_long_id(lengths[row], max_bytes))
