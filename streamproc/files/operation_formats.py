"""The columns in which files state each row's operation, and the values that those columns take."""

from collections.abc import Mapping
from dataclasses import dataclass

from sketches.change_feed import CHANGE_TYPE_COLUMN, CHANGE_TYPE_SIGNS
from streamproc.batches import Operation


@dataclass(frozen=True)
class OperationFormat:
    """A convention for marking insertions and deletions.

    Attributes:
        column: The name of the column.
        operations: The operation for each lower-case value. An empty cell is an insertion.
        has_upserts: Whether an update repeats the id without the old point, so that only table mode is correct.
        is_unordered: Whether every removal carries its point and rows may be in any order, so that only events
            mode is correct.
    """

    column: str
    operations: Mapping[str, Operation]
    has_upserts: bool = False
    is_unordered: bool = False


_INSERT, _DELETE, _UPDATE = Operation.INSERT, Operation.DELETE, Operation.UPDATE
_DELETION_FLAGS = {"false": _INSERT, "true": _DELETE, "0": _INSERT, "1": _DELETE, "f": _INSERT, "t": _DELETE}

EVENT_FORMAT = OperationFormat("op", {"insert": _INSERT, "delete": _DELETE, "update": _UPDATE})
OPERATION_FORMATS = (
    # Debezium's ExtractNewRecordState transform. It may be accompanied by a copy of Debezium's own `op`.
    OperationFormat("__deleted", _DELETION_FLAGS, has_upserts=True),
    EVENT_FORMAT,
    OperationFormat("__op", {"c": _INSERT, "r": _INSERT, "u": _UPDATE, "d": _DELETE}, has_upserts=True),
    OperationFormat("_fivetran_deleted", _DELETION_FLAGS, has_upserts=True),
    OperationFormat(
        CHANGE_TYPE_COLUMN,
        {value: _INSERT if sign > 0 else _DELETE for value, sign in CHANGE_TYPE_SIGNS.items()},
        is_unordered=True,
    ),
)
