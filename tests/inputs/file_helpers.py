"""Helpers that build files in memory and read them as the commands do."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from streamproc.batches import Operation
from streamproc.config import Config
from streamproc.config_tables import PointSettings
from streamproc.files.events import MissingValueCounts, build_event_batches
from streamproc.files.format_detection import open_source
from streamproc.files.source import ReadOptions


def read_events(content, columns=None, mode="events", decimal=None, header=None, name="f", **point_settings):
    """Return each event of the file `content` as (sign, id, *coordinates), and the notes."""
    data = content if isinstance(content, bytes) else content.encode()
    items, missing_counts = [], MissingValueCounts()
    with open_source(io.BytesIO(data), name, ReadOptions(columns, decimal=decimal, header=header)) as source:
        points = PointSettings(dim=source.schema.dim, columns=source.schema.columns, **point_settings)
        for events in build_event_batches(
            source, source.batches, Config("f", points, mode=mode), missing_counts
        ):
            signs = np.where(events.match_operation(Operation.DELETE), -1, 1).tolist()
            ids = [None] * len(events) if events.ids is None else events.ids.cast(pa.string()).to_pylist()
            for row, point in enumerate(events.points.tolist()):
                has_point = events.has_point is None or events.has_point[row]
                items.append((signs[row], ids[row], *(point if has_point else ())))
    return items, source.notes + missing_counts.format_notes()


def read_points(content, columns=None, **options):
    """Return the coordinates of each event of the file `content`."""
    return [list(item[2:]) for item in read_events(content, columns, **options)[0]]


def encode_parquet(write_options=None, /, **columns):
    pq.write_table(pa.table(columns), sink := io.BytesIO(), **write_options or {})
    return sink.getvalue()


def encode_npy(array):
    np.save(sink := io.BytesIO(), array)
    return sink.getvalue()
