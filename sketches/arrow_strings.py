"""Access to the Arrow arrays behind data frames' columns of strings."""

from typing import Any


def get_arrow_strings(column: Any) -> Any:
    """Return the Arrow array of a pandas or polars column of strings, or None for any other value.

    Converting such a column to Python strings would take longer than inserting its rows.
    """
    dtype = getattr(column, "dtype", None)
    if getattr(dtype, "storage", None) == "pyarrow" and str(dtype).startswith(("str", "large_string")):
        strings = getattr(column, "array", column).__arrow_array__()
    elif type(dtype).__name__ == "String" and hasattr(column, "to_arrow"):
        strings = column.to_arrow()
    else:
        return None
    return strings if str(strings.type) in ("string", "large_string") else None
