"""The replicas of a table's indexes under `data_dir`: locking one for use, and deleting abandoned ones."""

import logging
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain, count
from pathlib import Path

from streamproc.config import Config
from streamproc.errors import ConfigError

log = logging.getLogger(__name__)

HANDOVER_TIMEOUT_SECONDS = 2.0  # a worker that releases a shard closes its index within about this time
ABANDONED_SECONDS = 3600.0  # until then the shard may return, as it does in a rolling restart
COMMIT_MARKER = "committed"  # an empty file whose modification time identifies the newest replica


def get_index_directory(config: Config, shard: int) -> Path:
    """Return the directory that holds the index replicas of `shard`."""
    return Path(config.data_dir, config.topics.state, f"shard-{shard}")


@contextmanager
def acquire_replica(index_directory: Path) -> Iterator[Path]:
    """Lock the newest replica in `index_directory` that no other process holds, or a new one.

    A blocked worker keeps its replica locked after it has lost the shard, and must not block the next owner.

    Raises:
        ConfigError: The directory is not writable.
    """
    try:
        index_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        existing_paths = sorted(index_directory.glob("copy-*/"), key=_get_commit_time, reverse=True)
        paths = chain(existing_paths, (index_directory / f"copy-{number}" for number in count()))
        lock = _try_lock(path := next(paths), HANDOVER_TIMEOUT_SECONDS)
        while lock is None:
            lock = _try_lock(path := next(paths), 0)
    except (OSError, sqlite3.Error) as error:
        raise create_directory_error(index_directory, error) from None
    with closing(lock):
        yield path


class ReplicaCleaner:
    """Deletes replicas that no worker updates, because they would keep the points of deleted ids.

    A replica's idle time counts only while this worker runs, so a long outage deletes no index.
    """

    def __init__(self, config: Config) -> None:
        self._root = get_index_directory(config, 0).parent
        self._idle_since: dict[tuple[Path, float], float] = {}  # by path and commit time

    def delete_abandoned_replicas(self) -> None:
        """Delete the replicas that have been unlocked and unchanged for `ABANDONED_SECONDS`.

        Call it only while Kafka is reachable, because only then does every shard have an owner.
        """
        previous, self._idle_since, now = self._idle_since, {}, time.monotonic()
        for path in self._root.glob("shard-*/copy-*/"):
            try:
                if (lock := _try_lock(path, 0)) is None:
                    continue
                with closing(lock):
                    key = path, _get_commit_time(path)
                    if now < (idle_since := previous.get(key, now)) + ABANDONED_SECONDS:
                        self._idle_since[key] = idle_since
                    else:
                        shutil.rmtree(path)
                        log.info("Deleted the abandoned index %s", path)
            except (OSError, sqlite3.Error) as error:
                log.warning("Cannot check or delete the index %s: %s", path, error)


def create_directory_error(directory: Path, error: Exception) -> ConfigError:
    """Return the error to raise when the index in `directory` fails with `error`."""
    return ConfigError(
        f"cannot keep the index in {directory}: {error}. "
        "Set data_dir to a directory on local disk that this user can write to"
    )


def _try_lock(replica: Path, timeout: float) -> sqlite3.Connection | None:
    """Use SQLite's file lock, which is portable, supports a timeout, and ends with its process."""
    lock = sqlite3.connect(
        replica.with_name(f"lock-{replica.name}"), timeout=timeout, check_same_thread=False
    )
    try:
        lock.execute("BEGIN EXCLUSIVE")
    except sqlite3.Error as error:
        lock.close()
        if error.sqlite_errorcode not in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_NOTADB):
            raise
        return None
    return lock


def _get_commit_time(replica: Path) -> float:
    try:
        return (replica / COMMIT_MARKER).stat().st_mtime
    except FileNotFoundError:
        return 0.0
