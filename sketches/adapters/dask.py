"""Sketching and labelling of Dask data frames. Requires the extra `streamproc[dask]`."""

from collections.abc import Mapping
from itertools import batched
from typing import Any

import dask
import dask.dataframe as dd
import pandas as pd
import pyarrow as pa

from sketches.adapters.arrow import MERGE_FAN_IN, AnySketch, ClusterAssigner, SketchBuilder, merge_sketches
from sketches.clustering.result import Clustering

# Unlike NumPy's types, these can hold the null of a row without a cluster.
_NULLABLE_TYPES = {pa.int64(): pd.Int64Dtype(), pa.float64(): pd.Float64Dtype()}


def build_sketch(frame: dd.DataFrame, **options: Any) -> AnySketch:
    """Return the sketch of all rows of `frame`, computed in one pass on the current scheduler.

    Workers sketch the partitions and add the sketches as a tree, so this process receives only the total.

    Args:
        frame: The rows.
        options: The keyword arguments of `sketches.adapters.arrow.SketchBuilder`, such as `columns` and `id`.

    Raises:
        InvalidInputError: An option, a column or a row is invalid.
    """
    builder = SketchBuilder(list(frame.columns), **options)
    # `to_delayed` pushes the selection of columns down to the reader.
    partitions = frame[builder.input_columns].to_delayed()
    parts = [dask.delayed(_sketch_partition)(partition, builder) for partition in partitions]
    while len(parts) > 1:
        parts = [dask.delayed(merge_sketches)(group) for group in batched(parts, MERGE_FAN_IN, strict=False)]
    return builder.load_sketch(parts[0].compute())


def assign_clusters(
    frame: dd.DataFrame, result: Clustering | Mapping[Any, Clustering], **options: Any
) -> dd.DataFrame:
    """Return a lazy frame with the columns of `frame`, `cluster` and `distance`.

    Args:
        frame: The rows.
        result: A clustering, or with `key_by` a dict of them by key.
        options: The keyword arguments of `sketches.adapters.arrow.ClusterAssigner`, such as `vector`.

    Raises:
        InvalidInputError: An option or a column name is invalid.
    """
    assigner = ClusterAssigner(list(frame.columns), result, **options)
    # As a delayed value, the centres are in the graph once instead of once for each partition.
    shared_assigner = dask.delayed(assigner, traverse=False)
    return frame.map_partitions(
        _assign_partition, shared_assigner, meta=_assign_partition(frame._meta, assigner)
    )


def _convert_partition(partition: pd.DataFrame, column_names: list[str]) -> pa.Table:
    return pa.Table.from_pandas(partition, preserve_index=False, nthreads=1, columns=column_names)


def _sketch_partition(partition: pd.DataFrame, builder: SketchBuilder) -> bytes:
    return builder.sketch_partition(_convert_partition(partition, builder.input_columns).to_batches())


def _assign_partition(partition: pd.DataFrame, assigner: ClusterAssigner) -> pd.DataFrame:
    batches = _convert_partition(partition, assigner.input_columns).to_batches()
    labels = pa.Table.from_batches(map(assigner.assign_batch, batches), assigner.output_schema)
    columns = labels.to_pandas(types_mapper=_NULLABLE_TYPES.get)
    return partition.assign(**{name: column.array for name, column in columns.items()})
