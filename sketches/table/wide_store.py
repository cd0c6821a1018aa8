"""The storage engine of a table whose sketch would be large: many coordinates and a large `max_k`.

The index already has every point on disk, so the sketch in memory only has to select and weight the sample. It is
given a random projection of each point, which keeps outlying points apart from the others. The coreset's points are
then read from the index. The table's own sketch stays empty until `fill_sketch`.
"""

import copy
import math
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from sketches.coresets.coreset import Coreset
from sketches.dynamic.encoding import decode_coordinates, encode_coordinates, get_coordinate_range
from sketches.dynamic.settings import COMPACT_SAMPLE_SHARE, Settings, is_wide
from sketches.errors import InvalidInputError
from sketches.hashing import compute_tags
from sketches.ids import stack_ids
from sketches.limits import MIN_ID_BYTES
from sketches.projection import project_rows
from sketches.sketch import Sketch
from sketches.table.log import RecordLog
from sketches.table.store import RecordStore

# Up to this dim × max_k, the sample is as large as a default sketch's. It is never smaller than a compact one's.
MAX_FULL_SAMPLE_SIZE = 1 << 17
PROJECTED_DIM = 8


def needs_wide_store(settings: Settings) -> bool:
    """Return whether a table with `settings` uses a `WideStore`."""
    return is_wide(settings.dim, settings.max_k) and settings.method == "strata" and not settings.project


def _create_projected_sketch(sketch: Sketch) -> Sketch:
    settings = sketch.settings
    default_sample_k = 0 if settings.compact else min(settings.max_k, MAX_FULL_SAMPLE_SIZE // settings.dim)
    return Sketch(
        PROJECTED_DIM,
        dtype=np.promote_types(settings.stored_dtype, np.float32),
        max_k=max(settings.max_k, math.ceil(default_sample_k / COMPACT_SAMPLE_SHARE)),
        compact=True,
        seed=settings.seed,
        weighted=settings.weighted,
        grouped=settings.grouped,
        store_ids=MIN_ID_BYTES,  # the words stay zero, so every tag is decoded as an integer
        threads=sketch.threads,
    )


class WideStore(RecordStore):
    """See `RecordStore`."""

    def __init__(self, file: Path, sketch: Sketch, *, durable: bool) -> None:
        # The settings are read first, because the sketch later takes the column names of a frame.
        self._file, self._log_settings, self._durable = file.absolute(), asdict(sketch.settings), durable
        self._version_at_close: tuple[int, int, bytes] | None = None
        super().__init__(file, sketch, durable=durable, sampler=_create_projected_sketch(sketch))

    def _get_log_version(self) -> tuple[int, int, bytes]:
        return self.log.start, self.log.end, self.log.secret.tobytes()

    def discard_unsaved_changes(self) -> None:
        version = self._get_log_version()
        super().discard_unsaved_changes()
        if self._get_log_version() == version:  # otherwise the hash index refers to discarded records
            self._version_at_close = version

    def close(self) -> None:
        """Release the file. The hash index is kept if `reopen_log` needs it."""
        if self.sampler is self.sketch:
            super().close()
        elif self._durable:
            self.log.close()
        else:  # the caller unlinks the temporary file, which stays readable through the open connection
            weakref.finalize(self, self.log.close)

    @contextmanager
    def reopen_log(self) -> Iterator[None]:
        """Make the log of a closed store readable, for `build_coreset` and `fill_sketch`.

        Raises:
            InvalidInputError: The file no longer has the records that the store had when it was closed.
        """
        if not self._durable:
            yield
            return
        if self._file.exists():
            self.log = RecordLog(self._file, self._log_settings, self.log.width, durable=True)
            with closing(self.log):
                if self._get_log_version() == self._version_at_close:
                    yield
                    return
        raise InvalidInputError(
            "the table is closed, and its index has changed since: open it again, or read `sketch` before `close`"
        )

    def _get_sketch_arguments(self, inserted: np.ndarray, deleted: np.ndarray) -> tuple[Any, ...]:
        words, tags, counts = super()._get_sketch_arguments(inserted, deleted)
        return words if self.sampler is self.sketch else self._project_payloads(words), tags, counts

    def _project_payloads(self, words: np.ndarray) -> np.ndarray:
        """Return the payloads for `sampler`. Every step rounds alike in any batch, so that deletions cancel."""
        settings, target = self.sketch.settings, self.sampler.settings
        points = decode_coordinates(words, settings).astype(target.stored_dtype, copy=False)
        if settings.origin:
            points = points - settings.origin
        if settings.scale:
            points = points / settings.scale
        projected = project_rows(points, PROJECTED_DIM, settings.seed)
        if settings.metric == "cosine":
            projected /= np.abs(projected).max(axis=1, keepdims=True, initial=np.finfo(float).tiny)
        payloads = encode_coordinates(projected.clip(*get_coordinate_range(target.dtype, None)), target)
        payloads[:, target.point_words : target.id_columns.start] = words[
            :, settings.point_words : settings.id_columns.start
        ]
        payloads[:, target.id_columns.stop :] = words[:, settings.id_columns.stop :]
        return payloads

    def build_coreset(self) -> Coreset:
        """Return the sample of the projections, with the points and the ids of its records."""
        settings, coreset = self.sketch.settings, copy.copy(self.sampler.coreset())
        positions = self._hash_index.find_tag_positions(compute_tags(coreset.ids, len(coreset)))
        order, ids = positions.argsort(), np.full(len(coreset), None)
        points = np.empty((len(coreset), settings.dim), self.sampler.settings.dtype)
        for chunk in self._split_chunks(len(order)):
            rows = order[chunk]
            records = self.log.read_verified_records(positions[rows])
            points[rows], ids[rows] = self._get_coordinates(records), self._decode_ids(records)
        coreset.points, coreset.ids = points, stack_ids(ids.tolist())
        coreset.space, coreset.columns, coreset.max_k = settings.space, settings.columns, settings.max_k
        coreset.diagnostics = replace(coreset.diagnostics, coverage_radius=math.inf)
        return coreset

    def fill_sketch(self) -> None:
        """Add the live records to `sketch`, which from then on replaces the sketch of the projections."""
        sketch = self.sketch.copy()  # an interruption must leave `self.sketch` empty
        for first, records in self.log.scan_chunks():
            live_records = self._select_live_records(records, first)
            sketch.update_encoded(*super()._get_sketch_arguments(live_records, records[:0]))
        self.sketch = self.sampler = sketch
