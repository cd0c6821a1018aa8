"""The column in which the change feeds of Delta Lake and Iceberg mark insertions and deletions."""

CHANGE_TYPE_COLUMN = "_change_type"
# By lower-case value. Delta Lake's names come first, then Iceberg's.
CHANGE_TYPE_SIGNS = {
    "insert": 1,
    "update_postimage": 1,
    "update_after": 1,
    "delete": -1,
    "update_preimage": -1,
    "update_before": -1,
}
