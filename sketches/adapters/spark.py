"""Sketching and labelling of Spark data frames. Requires the extra `streamproc[spark]`, also on the executors.

Only the data frame API is used, and no RDDs.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame, functions, types
from pyspark.sql.pandas.types import from_arrow_schema

from sketches.adapters.arrow import MERGE_FAN_IN, AnySketch, ClusterAssigner, SketchBuilder, merge_sketches
from sketches.adapters.arrow_columns import PACKED_COLUMN
from sketches.clustering.result import Clustering
from sketches.errors import InvalidInputError, ProblemTooLargeError

MAX_SKETCH_BYTES = 2_000_000_000  # Spark's limit on a binary value is 2 GiB
_PART_SCHEMA = "sketch binary"
# The data frame API does not reveal the number of partitions, so the depth of the tree is fixed. With Spark's
# default of 200 shuffle partitions, these levels leave at most 25 sketches for the final task.
_INNER_MERGE_LEVELS = 2
_PACKABLE_TYPES = (types.DoubleType, types.FloatType, types.IntegralType)
_LABELS_COLUMN = "__streamproc_labels"


def build_sketch(frame: DataFrame, **options: Any) -> AnySketch:
    """Return the sketch of all rows of `frame`, computed in one pass. No row is shuffled.

    Executors sketch the partitions and add the sketches as a tree, so the driver receives only the total.

    Args:
        frame: The rows, in a frame that is not streaming.
        options: The keyword arguments of `sketches.adapters.arrow.SketchBuilder`, such as `columns` and `id`.

    Raises:
        InvalidInputError: An option or a column name is invalid.
        pyspark.errors.PythonException: A task found an invalid row. The message contains the cause.
    """
    if frame.isStreaming:
        raise InvalidInputError("frame is streaming: call build_sketch in foreachBatch, and add the sketches")
    builder = SketchBuilder(frame.columns, **options)
    inputs = _select_inputs(frame, builder, options.get("columns"))
    input_names = list(inputs)

    def sketch_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        renamed_batches = (batch.rename_columns(input_names) for batch in batches)
        return _wrap_sketch(builder.sketch_partition(renamed_batches))

    # `mapInArrow` fails on a column name that has a dot, so the columns are numbered in between.
    numbered_inputs = (column.alias(f"_{index}") for index, column in enumerate(inputs.values()))
    parts = frame.select(*numbered_inputs).mapInArrow(sketch_partition, _PART_SCHEMA)
    for _ in range(_INNER_MERGE_LEVELS):
        # A retried task has the same partition id, so its sketch goes to the same parent.
        parent = (functions.spark_partition_id() / MERGE_FAN_IN).cast("int")
        parts = (
            parts.withColumn("parent", parent)
            .repartition("parent")
            .mapInArrow(_merge_partition, _PART_SCHEMA)
        )
    rows = parts.repartition(1).mapInArrow(_merge_partition, _PART_SCHEMA).collect()
    return builder.load_sketch(bytes(rows[0].sketch) if rows else b"")


def assign_clusters(
    frame: DataFrame, result: Clustering | Mapping[Any, Clustering], **options: Any
) -> DataFrame:
    """Return a lazy frame with the columns of `frame`, `cluster` and `distance`.

    Args:
        frame: The rows.
        result: A clustering, or with `key_by` a dict of them by key.
        options: The keyword arguments of `sketches.adapters.arrow.ClusterAssigner`, such as `vector`.

    Raises:
        InvalidInputError: An option or a column name is invalid.
    """
    assigner = ClusterAssigner(frame.columns, result, **options)

    def assign_rows(*columns: pa.Array) -> pa.Array:
        return assigner.assign_batch(pa.record_batch(list(columns), assigner.input_columns)).to_struct_array()

    # Spark infers the kind of UDF from the annotations, which its type stubs do not allow for.
    result_type = from_arrow_schema(assigner.output_schema)
    assign = functions.arrow_udf(assign_rows, result_type)  # type: ignore[call-overload, unused-ignore]
    labelled = frame.withColumn(_LABELS_COLUMN, assign(*map(_quote_column, assigner.input_columns)))
    return labelled.select("*", f"{_LABELS_COLUMN}.*").drop(_LABELS_COLUMN)


def _select_inputs(
    frame: DataFrame, builder: SketchBuilder, columns: Sequence[str] | None
) -> dict[str, Column]:
    """Return the columns for the tasks, by name. The JVM converts one array to Arrow faster than many columns."""
    numeric_names = {field.name for field in frame.schema if isinstance(field.dataType, _PACKABLE_TYPES)}
    if columns is None or not numeric_names.issuperset(columns):
        return {name: _quote_column(name) for name in builder.input_columns}
    point = functions.array(*(_quote_column(name).cast("double") for name in columns))
    return {PACKED_COLUMN: point} | {name: _quote_column(name) for name in builder.role_columns}


def _quote_column(name: str) -> Column:
    """Return the top-level column `name`. Unquoted, a dot would denote a field of a struct."""
    return functions.col(f"`{name.replace('`', '``')}`")


def _wrap_sketch(data: bytes) -> Iterator[pa.RecordBatch]:
    if len(data) > MAX_SKETCH_BYTES:
        raise ProblemTooLargeError(
            f"a sketch has {len(data):,} bytes, and Spark transfers at most {MAX_SKETCH_BYTES:,} in one value: "
            "lower max_k, use dtype='float32' or project=, or sketch a part of the keys at a time"
        )
    if data:
        yield pa.record_batch({"sketch": pa.array([data], pa.binary())})


def _merge_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    return _wrap_sketch(merge_sketches(part.as_py() for batch in batches for part in batch["sketch"]))
