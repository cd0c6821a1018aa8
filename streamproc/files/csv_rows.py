"""Row-by-row CSV tokenizing, for samples and for blocks that Arrow cannot parse as one row a line."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from streamproc.files.blocks import TextBlock, decode_text
from streamproc.files.parsing import is_missing, is_number
from streamproc.files.source import SourceLocation

_DOS_END_OF_FILE = "\x1a"
# Files with these delimiters are often written without any quoting, so a quote may be an ordinary character.
_UNQUOTED_DELIMITERS = "\t |"


class CsvRow(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str]


def split_rows(
    location: SourceLocation, block: TextBlock, delimiter: str, width: int = 0, keeps_empty_rows: bool = False
) -> Iterator[CsvRow]:
    """Yield the rows of `block` that are not blank.

    Args:
        location: The file, for error messages.
        block: The lines to tokenize.
        delimiter: The character between cells.
        width: The number of columns, or 0 if it is not known yet.
        keeps_empty_rows: Whether to yield rows of `width` empty cells.

    Raises:
        UserError: If a quote is never closed, or encloses lines that look like rows of their own.
    """
    csv.field_size_limit(max(csv.field_size_limit(), len(block.data) + 4))
    stream = io.BytesIO(block.data)

    def create_reader() -> Iterator[list[str]]:
        # The extra line becomes a row of its own, unless an open quote includes it in a value.
        lines = chain(map(decode_text, stream), ["end\n"])
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)

    reader, line_index, previous_width = create_reader(), 0, 0
    while line_index < block.line_count:
        offset = stream.tell()
        cells = next(reader)
        first_line = int(block.lines[line_index])
        text = "".join(cells)
        line_count = 1 + text.count("\n")
        if line_count > 1:
            lines = decode_text(block.data[offset : stream.tell()]).split("\n")[:-1]
            literal_rows = [_split_literally(line, delimiter) for line in lines[:2]]
            expected_width = width or previous_width or len(literal_rows[-1])
            is_data = all(re.search(r"\d", line) for line in lines[:2])  # not a header with a wrapped name
            if (
                delimiter in _UNQUOTED_DELIMITERS
                and is_data
                and {*map(len, literal_rows)} == {expected_width}
            ):
                cells, line_count = literal_rows[0], 1
                stream.seek(block.data.index(b"\n", offset) + 1)
                reader = create_reader()
            elif line_count > len(lines):
                raise location.create_error(first_line, "a quote is never closed; close or remove it")
            elif sum(_is_similar_row(line, cells, delimiter) for line in lines) > 1:
                raise location.create_error(
                    first_line,
                    f"a quote opens here and closes on line {block.lines[line_index + line_count - 1]}, but the "
                    'lines look like separate rows; remove the quote, or write it as "" inside a quoted value',
                )
        line_index += line_count
        if text.replace(_DOS_END_OF_FILE, "").strip() or (keeps_empty_rows and len(cells) == width):
            previous_width = len(cells)
            yield CsvRow(first_line, int(block.lines[line_index - 1]), cells)


def _split_literally(line: str, delimiter: str) -> list[str]:
    """Tokenize one line with quotes as ordinary characters."""
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, quoting=csv.QUOTE_NONE), [])


def _is_similar_row(line: str, cells: list[str], delimiter: str) -> bool:
    """Return whether `line` alone has as many cells as `cells`, with numbers in the same columns."""
    line_cells = _split_literally(line, delimiter)
    if len(line_cells) != len(cells):
        return False
    values = [value for value, cell in zip(line_cells, cells, strict=True) if is_number(cell)]
    return any(map(is_number, values)) and all(is_number(value) or is_missing(value) for value in values)
