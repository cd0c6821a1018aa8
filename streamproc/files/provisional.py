"""Provisional settings from the start of a file, so that sketching can overlap with collecting statistics."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice

from streamproc.errors import UserError
from streamproc.files.inference import InferredSettings, SettingOverrides, create_statistics, infer_settings
from streamproc.files.source import FileSource, RowBatch


class SettingsChangedError(Exception):
    """The provisional settings are not the final ones, so any result that used them must be discarded."""


class ProvisionalSettings:
    """One pass over `source`, which adds each batch to `statistics` as it is drawn from `batches`.

    Attributes:
        settings: The settings inferred after both the first and the second batch. None if they differ, as scales
            computed from the data always do, or if the file has only one batch.
    """

    def __init__(self, source: FileSource, overrides: SettingOverrides) -> None:
        self._source, self._overrides = source, overrides
        self.statistics = create_statistics(source, overrides)
        remaining = self._generate_batches()
        head = [(batch, self._infer_current_settings()) for batch in islice(remaining, 2)]
        self.settings = head[0][1] if len(head) == 2 and head[0][1] == head[1][1] else None
        self.batches = chain(iter([batch for batch, _ in head]), remaining)

    def verify_batches(self, batches: Iterable[RowBatch]) -> Iterator[RowBatch]:
        """Yield `batches`, and raise `SettingsChangedError` unless the entire file confirms `settings`."""
        for count, batch in enumerate(batches, 1):
            if count.bit_count() == 1:  # at powers of two, since inference is slow for thousands of columns
                self._verify_settings()
            yield batch
        self._verify_settings()

    def _generate_batches(self) -> Iterator[RowBatch]:
        for batch in self._source.batches:
            self.statistics.add_batch(batch)
            yield batch

    def _infer_current_settings(self) -> InferredSettings | None:
        try:
            return infer_settings(self._source, self.statistics, self._overrides)
        except UserError:
            return None  # the complete statistics give a more accurate message

    def _verify_settings(self) -> None:
        if self._infer_current_settings() != self.settings:
            raise SettingsChangedError
