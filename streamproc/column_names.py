"""Column names: lookup by name or number, and formatting for messages and command lines."""

import csv
import io
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence

from streamproc.errors import UserError


class ColumnIndex:
    """Constant-time lookup of the columns in `names`. Errors name `source_name` as their location."""

    def __init__(self, names: Sequence[str], source_name: str) -> None:
        self.names, self.source_name = names, source_name
        self._indices: dict[str, list[int]] = defaultdict(list)
        for index, name in enumerate(names):
            self._indices[normalize_name(name)].append(index)

    def find_column(self, name: str) -> int | None:
        """Return the index of the column called `name`, or None. An exact match beats a case-insensitive one.

        Raises:
            UserError: If several columns match equally well.
        """
        matches = self._indices.get(normalize_name(name), [])
        matches = [index for index in matches if self.names[index] == name] or matches
        if len(matches) > 1:
            raise UserError(
                f"{self.source_name} has {len(matches)} columns named {name!r}; rename all but one"
            )
        return matches[0] if matches else None

    def require_column(self, name: str) -> int:
        """Return the index of the column called `name`, or raise a `UserError` that lists the columns."""
        if (index := self.find_column(name)) is None:
            raise UserError(f"{self.source_name} has no column {name!r}; it has {format_names(self.names)}")
        return index

    def resolve_columns(self, references: Sequence[str]) -> list[int]:
        """Return the indices for the comma-separated `references` of a --columns option.

        A reference is a name or, if no column has that name, a number from 1. Adjacent references are joined
        if they spell a name that contains commas, because a shell removes the quotes around such a name.

        Raises:
            UserError: If a reference matches no column, or several.
        """
        split_names = {
            tuple(map(normalize_name, name.split(","))): name for name in self.names if "," in name
        }
        part_counts = sorted(set(map(len, split_names)), reverse=True)
        indices, start = [], 0
        while start < len(references):
            name, part_count = references[start], 1
            for count in part_counts:
                if (parts := tuple(map(normalize_name, references[start : start + count]))) in split_names:
                    name, part_count = split_names[parts], count
                    break
            is_number = name.isdecimal() and len(name) < 10 and 1 <= int(name) <= len(self.names)
            if is_number and self.find_column(name) is None:
                indices.append(int(name) - 1)
            else:
                indices.append(self.require_column(name))
            start += part_count
        return indices


def normalize_name(name: str) -> str:
    """Return the form of `name` that case-insensitive matching compares."""
    return name.strip().casefold()


def format_names(names: Sequence[str], limit: int = 12) -> str:
    """Join the first `limit` of `names` for a message, with control characters escaped."""
    text = ", ".join(repr(name[:40])[1:-1] for name in names[:limit])
    return text + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def parse_column_list(text: str) -> tuple[str, ...]:
    """Split the value of a --columns option at commas. A name in double quotes may contain commas."""
    return tuple(name.strip() for row in csv.reader(io.StringIO(text), skipinitialspace=True) for name in row)


def format_columns_option(names: Iterable[str]) -> str:
    """Return a --columns option that selects `names` when it is pasted into a POSIX shell."""
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(names)
    printable = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text.getvalue())
    return f"--columns {shlex.quote(printable)}"
