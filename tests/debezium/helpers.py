"""Loads the records that capture.py and capture_mongodb.py wrote, and applies change records to a table."""

import json
from pathlib import Path

from sketches import Sketch
from sketches.table.table import SketchTable
from streamproc.batches import RecordBatch
from streamproc.config import make_config
from streamproc.pipeline.modes.table import apply_records

FIXTURES = Path(__file__).parent / "fixtures"
XY = {"columns": ["x", "y"]}


def encode_json(part):
    if part is None or isinstance(part, bytes):
        return part
    return json.dumps(part, separators=(",", ":")).encode()


def load_fixture(name, *, with_headers=False):
    """Return (key, value) pairs, or with `with_headers` a `RecordBatch`."""
    records = [json.loads(line) for line in (FIXTURES / f"{name}.jsonl").read_text().splitlines()]
    pairs = [record[:2] for record in records]
    if not with_headers:
        return pairs
    headers = [[(key, text.encode()) for key, text in dict(*record[2:]).items()] for record in records]
    return build_records(pairs, headers)


def build_records(pairs, headers=None):
    return RecordBatch(
        [encode_json(value) for _, value in pairs], [encode_json(key) for key, _ in pairs], headers
    )


def build_config(points, **records):
    return make_config({"name": "s", "points": points, "records": {"format": "debezium", **records}})


def apply_changes(pairs, points, batch_size=100, **records):
    """Apply (key, value) pairs as on a topic with several partitions. Return the sketch's bytes and the reasons."""
    config, reasons = build_config(points, **records), []
    with SketchTable(**config.get_sketch_options()) as table:
        for start in range(0, len(pairs), batch_size):
            rejects = apply_records(table, build_records(pairs[start : start + batch_size]), config)
            reasons += [reject.reason for reject in rejects]
        return table.sketch.to_bytes(), reasons


def build_sketch_bytes(points_by_id, points, **options):
    sketch = Sketch(**build_config(points).get_sketch_options())
    if points_by_id:
        sketch.insert(list(points_by_id.values()), ids=list(points_by_id), **options)
    return sketch.to_bytes()
