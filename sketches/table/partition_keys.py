"""The dictionary that encodes the partition key of each record as one word. Code 0 means no key."""

import numpy as np
import pyarrow as pa

from sketches.table.log import CorruptIndexError, RecordLog


class KeyDictionary:
    """The partition keys that are stored in `log`, and the number of live records with each."""

    def __init__(self, log: RecordLog) -> None:
        self._log = log
        self._names = log.read_partition_keys()  # by code
        self._codes = {name: code for code, name in self._names.items()}
        self._max_code = max(self._names, default=0)
        self._free_codes = [code for code in range(1, self._max_code) if code not in self._names]
        self._record_counts = np.zeros(self._max_code + 1, np.int64)
        self._record_counts[[0, *self._free_codes]] = -1  # not in use

    def encode_keys(self, keys: pa.Array) -> np.ndarray:
        """Return the (n,) codes of text `keys`, with 0 for null. A code that no record takes is freed later."""
        self.delete_unused_keys()
        encoded = keys.dictionary_encode()
        names = encoded.dictionary.to_pylist()
        if new_names := [name for name in names if name not in self._codes]:
            self._add_keys(new_names)
        codes = np.array([*map(self._codes.__getitem__, names), 0], np.uint64)
        return codes[encoded.indices.fill_null(len(names)).to_numpy()]

    def _add_keys(self, names: list[str]) -> None:
        if (missing_count := len(names) - len(self._free_codes)) > 0:
            self._free_codes += range(self._max_code + missing_count, self._max_code, -1)
            self._max_code += missing_count
            self._record_counts = np.pad(self._record_counts, (0, missing_count), constant_values=-1)
        added = {self._free_codes.pop(): name for name in names}
        self._log.write_partition_keys(added)
        self._names |= added
        self._codes |= {name: code for code, name in added.items()}
        self._record_counts[list(added)] = 0

    def decode_keys(self, codes: np.ndarray) -> pa.DictionaryArray:
        """Return the keys of (n,) `codes`, with null for 0."""
        codes = codes.astype(np.int64)
        encoded = pa.array(codes, mask=codes == 0).dictionary_encode()
        names = list(map(self._names.__getitem__, encoded.dictionary.to_pylist()))
        return pa.DictionaryArray.from_arrays(encoded.indices, pa.array(names, pa.large_string()))

    def count_records(self, codes: np.ndarray, change: int) -> None:
        """Add `change` to the record count of each of the (n,) `codes`.

        Raises:
            CorruptIndexError: A code has no key.
        """
        codes = codes[codes != 0].astype(np.int64)
        if len(codes) and (codes.max() > self._max_code or self._record_counts[codes].min() < 0):
            raise CorruptIndexError("the partition key of a record is missing or fails its checksum")
        np.add.at(self._record_counts, codes, change)

    def reset_counts(self) -> None:
        """Set the record count of every key to 0."""
        self._record_counts.clip(max=0, out=self._record_counts)

    def delete_unused_keys(self) -> None:
        """Remove the keys that no live record has."""
        if codes := np.flatnonzero(self._record_counts == 0).tolist():
            self._log.delete_partition_keys(codes)
            for code in codes:
                del self._codes[self._names.pop(code)]
            self._free_codes += codes
            self._record_counts[codes] = -1
