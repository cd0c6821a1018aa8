"""Builds records and applies them to a sketch or a table, without a broker."""

import json

import pyarrow as pa

from sketches import Sketch
from sketches.table.table import SketchTable
from streamproc.batches import RecordBatch
from streamproc.config import make_config
from streamproc.pipeline.modes import events, table


def build_config(points=None, **settings):
    return make_config({"name": "t", "points": points or {"dim": 2}, **settings})


def build_sketch(X=(), ids=None, *, weights=None, groups=None, **points):
    sketch = Sketch(**build_config(points).get_sketch_options())
    if len(X):
        sketch.insert(X, ids=ids, weights=weights, groups=groups)
    return sketch


def encode_event(**fields):
    return json.dumps(fields).encode()


def encode_frame(columns, **options):
    frame, sink = pa.table(columns), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, frame.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(frame)
    return sink.getvalue().to_pybytes()


def apply_values(values, **points):
    """Return a new sketch of `values` in events mode, and the rejects."""
    sketch = build_sketch(**points)
    return sketch, events.apply_records(sketch, RecordBatch(values), build_config(points))


def apply_log(log, points=None, *, batch_size=1000, **settings):
    """Return a new sketch of `log` in table mode, and the rejects. An entry is a value or a (key, value) pair."""
    config, rejects = build_config(points, mode="table", **settings), []
    keys, values = zip(*(entry if isinstance(entry, tuple) else (None, entry) for entry in log), strict=True)
    with SketchTable(**config.get_sketch_options()) as sketch_table:
        for start in range(0, len(log), batch_size):
            records = RecordBatch(values, keys).take(slice(start, start + batch_size))
            rejects += [
                (start + index, reason)
                for index, reason in table.apply_records(sketch_table, records, config)
            ]
    return sketch_table.sketch, rejects


def get_live_points(sketch):
    return sorted(sketch.coreset().points.tolist()) if sketch.count else []
