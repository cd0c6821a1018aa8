"""Checkpoints as immutable files in a directory, named by shard and by the sum of their offsets.

The deltas of a keyed checkpoint are named after it: "shard-S-OFFSETS-CHAIN-INDEX.delta".
"""

import logging
from collections.abc import Callable
from pathlib import Path

from sketches.atomic_file import PARTIAL_SUFFIX, open_atomic_file
from streamproc.checkpoint import (
    BrokenChainError,
    ChainLink,
    Checkpoint,
    CheckpointHeader,
    decode_checkpoint,
    encode_checkpoint,
)
from streamproc.errors import CorruptCheckpointError, UserError

log = logging.getLogger(__name__)

RETAINED_CHECKPOINTS = 2  # the newest, and a fallback


class DirectoryStore:
    """A `CheckpointStore` in `directory`, which is created if necessary. I/O errors raise `UserError`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._full_paths: dict[int, Path] = {}  # by shard: the last full checkpoint that was saved
        self.location = f"the directory {directory}"
        try:
            directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"cannot keep checkpoints in {directory}: {error.strerror}") from None

    def save(self, checkpoint: Checkpoint) -> None:
        shard, offset_sum = checkpoint.header.shard, sum(checkpoint.header.offsets.values())
        path = self._directory / f"shard-{shard}-{offset_sum:020}.checkpoint"
        if checkpoint.link is not None and checkpoint.is_delta:
            if (full_path := self._full_paths.get(shard)) is None or not full_path.exists():
                raise BrokenChainError(f"{self.location} lacks the full checkpoint of shard {shard}")
            path = _get_delta_path(full_path, checkpoint.link)
        try:
            # A sketch contains real points, so only the owner may read it.
            with open_atomic_file(path, permissions=0o600) as file:
                file.write(encode_checkpoint(checkpoint))
            if not checkpoint.is_delta:
                self._full_paths[shard] = path
                self._delete_obsolete_files(shard, path)
        except OSError as error:
            raise UserError(f"cannot write the checkpoint {path}: {error.strerror}") from None

    def load(self, shard: int) -> Checkpoint | None:
        """Return the newest valid checkpoint of `shard` unparsed. See `CheckpointStore.load_newest`."""
        return self.load_newest(shard, lambda checkpoint: checkpoint)

    def load_newest[T](self, shard: int, parse: Callable[[Checkpoint], T]) -> T | None:
        paths = self._list_newest_first(shard)
        for path in paths:
            chain = _read_chain(path)
            while chain:
                try:
                    return parse(chain.pop()._replace(predecessors=tuple(chain)))
                except CorruptCheckpointError as error:
                    log.warning("Skipping the checkpoint %s with %d deltas: %s", path, len(chain), error)
        if paths:
            raise CorruptCheckpointError(
                f"every checkpoint of shard {shard} in {self.location} is corrupt. {self.describe_reset(None)}"
            )
        return None

    def describe_reset(self, header: CheckpointHeader | None) -> str:
        return "To rebuild the sketch from the input, use another directory as the store"

    def _delete_obsolete_files(self, shard: int, newest_path: Path) -> None:
        # Files with higher offsets were found to be corrupt, and must not displace a valid one.
        older_paths = [path for path in self._list_newest_first(shard) if path <= newest_path]
        fallback_stems = tuple(path.stem for path in older_paths[1:RETAINED_CHECKPOINTS])
        delta_paths = self._directory.glob(f"shard-{shard}-*.delta")
        for path in [
            *older_paths[RETAINED_CHECKPOINTS:],
            *(path for path in delta_paths if not path.name.startswith(fallback_stems)),
            *self._directory.glob(f"shard-{shard}-*{PARTIAL_SUFFIX}"),
        ]:
            path.unlink()

    def _list_newest_first(self, shard: int) -> list[Path]:
        return sorted(self._directory.glob(f"shard-{shard}-*.checkpoint"), reverse=True)


def _get_delta_path(full_path: Path, link: ChainLink) -> Path:
    return full_path.with_name(f"{full_path.stem}-{link.chain_id}-{link.index:04}.delta")


def _read_chain(full_path: Path) -> list[Checkpoint]:
    """Return the checkpoint at `full_path` and its deltas, up to the first that is missing or corrupt."""
    chain: list[Checkpoint] = []
    path, expected_link = full_path, None
    try:
        while True:
            checkpoint = decode_checkpoint(path.read_bytes())
            if (checkpoint.link if chain or checkpoint.is_delta else None) != expected_link:
                raise CorruptCheckpointError(f"its {checkpoint.link} does not match its file name")
            chain.append(checkpoint)
            if checkpoint.link is None:
                break
            expected_link = checkpoint.link.get_successor()
            if not (path := _get_delta_path(full_path, expected_link)).exists():
                break
    except CorruptCheckpointError as error:
        log.warning("Skipping the checkpoint %s: %s", path, error)
    return chain
