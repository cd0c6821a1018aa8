"""Detection of a CSV file's delimiter, header and number formats from its first block."""

import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise

from streamproc.errors import UserError
from streamproc.files.blocks import TextBlock, decode_text
from streamproc.files.columns import (
    MAX_COLUMNS,
    ColumnSamples,
    ColumnSelection,
    check_column_count,
    select_columns,
)
from streamproc.files.csv_rows import CsvRow, split_rows
from streamproc.files.geometry import is_geometry_column
from streamproc.files.operation_formats import EVENT_FORMAT
from streamproc.files.parsing import (
    MISSING_MARKERS,
    UNITS,
    NumberFormat,
    infer_number_formats,
    is_missing,
    is_number,
    is_numeric_column,
)
from streamproc.files.source import SAMPLE_ROWS, EmptyInputError, ReadOptions, SourceLocation
from streamproc.files.vectors import is_list_literal

# In order of precedence: a comma that splits every row may still be a decimal comma.
_DELIMITERS = "\t;|,"
_UNIT_CELL = re.compile(
    rf"{UNITS}|[\[(].*|.*[/°%].*|deg(rees?)?([ _].*)?|\w*(met(er|re)|gram|second)s|float\d*|double",
    re.IGNORECASE,
)
_PLAIN_NUMBER = re.compile(r"-?\d+([.,]\d+)?", re.ASCII)
_YEAR_RANGE = (1800, 2100)
_MIN_MONOTONIC_COUNT = 8  # fewer numbers are often in order by accident


@dataclass(frozen=True)
class CsvLayout:
    """How to read a CSV file. Its data starts after the line numbered `last_header_line`."""

    delimiter: str
    last_header_line: int
    has_header: bool
    selection: ColumnSelection
    number_formats: dict[int, NumberFormat]


def detect_layout(
    location: SourceLocation, block: TextBlock, options: ReadOptions
) -> tuple[CsvLayout, list[str]]:
    """Return the layout of the file that starts with `block`, and notes on skipped lines and columns.

    Raises:
        UserError: If the file has no data, or its header or its coordinates are ambiguous.
    """
    delimiter, width = _detect_delimiter(location, block)
    check_column_count(location, width)
    rows = list(islice(split_rows(location, block.drop_blank_lines(delimiter), delimiter), SAMPLE_ROWS))
    notes, last_header_line = [], 0
    if not options.header and _is_shape_row(rows, width, block.line_count):
        last_header_line = rows.pop(0).last_line
        notes.append(f"Line {last_header_line} states the numbers of rows and columns; it is skipped")
    header = None
    if options.header is not False:
        header = _find_header(location, rows[_count_title_rows(rows, width) :], width, options)
    if header:
        last_header_line = header.last_line
    names = (
        [_decode_column_name(cell) for cell in header.cells] if header else [str(i + 1) for i in range(width)]
    )
    body = [row for row in rows if row.first_line > last_header_line and len(row.cells) == width]
    if not body:
        raise EmptyInputError(f"{location.file} has a header but no rows of {width} values")

    samples = [
        [cell for cell in column if not is_missing(cell)]
        for column in zip(*(row.cells for row in body), strict=True)
    ]
    selection, column_notes = select_columns(
        location, names, samples, options if header else replace(options, configured_columns=None)
    )
    notes += column_notes
    if header is None and options.header is None and not last_header_line:
        notes.append(
            "The first row holds numbers, so it is read as a point; pass --header if it names the columns"
        )
    elif header and header.first_line > rows[0].first_line:
        notes.append(f"The header is on line {header.first_line}; the lines above it are skipped")
    if (
        header
        and len(body) > 1
        and not selection.vector
        and _has_words_for_numbers(body[0].cells, samples, selection)
    ):
        last_header_line = body[0].last_line
        notes.append(f"Line {last_header_line} holds words, such as units, instead of numbers; it is skipped")
    numeric_samples = {index: samples[index] for index in selection.numeric_indices}
    number_formats = infer_number_formats(names, numeric_samples, options.decimal)
    return CsvLayout(delimiter, last_header_line, header is not None, selection, number_formats), notes


def _has_words_for_numbers(cells: list[str], samples: ColumnSamples, selection: ColumnSelection) -> bool:
    """Return whether `cells` has words in at least two numeric columns. One word alone is an invalid value."""
    coordinates = set(selection.new.coordinates) - selection.constants.keys()
    if any(re.search(r"\d\d|^\W*(\d|inf)", cells[index]) for index in coordinates):
        return False
    if all(is_missing(cells[index]) for index in coordinates):
        return False
    word_columns = [index for index, cell in enumerate(cells) if not is_missing(cell) and not is_number(cell)]
    return sum(index in coordinates or is_numeric_column(samples[index]) for index in word_columns) > 1


def _decode_column_name(cell: str) -> str:
    """Decode a name that is not UTF-8 as Windows-1252, which Excel on Windows writes."""
    is_escaped = re.search("[\udc80-\udcff]", cell)
    return (cell.encode(errors="surrogateescape").decode("cp1252", "replace") if is_escaped else cell).strip()


def _detect_delimiter(location: SourceLocation, block: TextBlock) -> tuple[str, int]:
    """Return the delimiter that splits the most rows into equally many cells, and that number of cells."""
    best, best_count, quote_error = (",", 1), 0, None
    head = next(block.split_lines(100 * SAMPLE_ROWS))
    for delimiter in _DELIMITERS + " ":
        if delimiter.encode() not in head.data or (
            delimiter == " " and (best_count or quote_error or _is_one_column(head))
        ):
            continue
        widths = []
        try:
            for row in islice(split_rows(location, head, delimiter), 200):
                widths.append(len(row.cells))
                if widths[-1] > MAX_COLUMNS:
                    return delimiter, widths[-1]
        except UserError as error:  # the wrong delimiter can make a quote look unclosed
            if min(widths[-5:]) > 1 if widths else delimiter == ",":
                quote_error = quote_error or error
            continue
        # Reversed, so that a tie goes to the data and not to a title above it.
        for width, count in Counter(reversed(widths)).most_common(1):
            if width > 1 and count > best_count:
                best, best_count = (delimiter, width), count
    if quote_error and not best_count:
        raise quote_error
    return best


def _is_one_column(block: TextBlock) -> bool:
    """Return whether the spaces in `block` are inside values, as in 1 200, 39 mm and POINT (1 2)."""
    lines = [decode_text(line) for line in islice(io.BytesIO(block.data), 200) if line.strip()]
    has_numbers = any(is_number(word) for line in lines[-5:] for word in line.split(maxsplit=20)[:20])
    return (
        not has_numbers
        or is_numeric_column(lines)
        or any(map(is_list_literal, lines))
        or is_geometry_column(lines[-5:])
    )


def _is_shape_row(rows: list[CsvRow], width: int, line_count: int) -> bool:
    """Return whether the first row is `row_count column_count`, as in word2vec files. One column may be a label."""
    cells = [cell.strip() for cell in rows[0].cells if cell.strip()] if len(rows) > 1 else []
    if len(cells) < 2 or not all(cell.isdecimal() and len(cell) < 16 for cell in cells[:2]):
        return False
    if any(map(is_number, cells[2:])):
        return False
    filled_width = width - (not rows[1].cells[-1].strip())  # word2vec ends each line with a space
    if int(cells[1]) not in (filled_width, filled_width - 1):
        return False
    is_row_count = int(cells[0]) == line_count - 1
    if len(cells) == filled_width:  # the row could be a point
        return is_row_count and any("." in cell for cell in rows[1].cells)
    return is_row_count or int(cells[0]) >= len(rows) - 1


def _count_title_rows(rows: list[CsvRow], width: int) -> int:
    """Return the index of the last row of words above the data, since a title may be as wide as the header."""
    tail = [row.cells for row in rows[len(rows) // 2 :][-50:] if len(row.cells) == width]
    numeric_columns = [index for index, cells in enumerate(zip(*tail, strict=True)) if _has_numbers(cells)]
    word_rows: list[int] = []
    for row_index, row in enumerate(rows[:50] if len(numeric_columns) > 1 else ()):
        if len(row.cells) != width or any(is_missing(row.cells[index]) for index in numeric_columns):
            continue
        if all(is_number(row.cells[index]) for index in numeric_columns):
            break
        if not any(is_number(row.cells[index]) for index in numeric_columns):
            word_rows.append(row_index)
    if len(word_rows) > 1 and _is_units_row(rows[word_rows[-1]], rows[word_rows[-2]]):
        word_rows.pop()
    return word_rows[-1] if word_rows else 0


def _is_units_row(row: CsvRow, previous: CsvRow) -> bool:
    words, names = ([cell.strip().lower() for cell in each.cells if cell.strip()] for each in (row, previous))
    if row.first_line > previous.last_line + 1 or names[0].startswith("#") or len(set(names)) < len(names):
        return False
    return (
        bool({"op", "id"} & set(names))
        or len(set(words)) < len(names)
        or any(map(_UNIT_CELL.fullmatch, words))
    )


def _find_header(
    location: SourceLocation, rows: list[CsvRow], width: int, options: ReadOptions
) -> CsvRow | None:
    """Return the row of column names, below any title. Return None if the file starts with its data."""
    complete_rows = [row.cells for row in rows[:100] if len(row.cells) == width]
    used_columns = [i for i in range(width) if any(cells[i].strip() for cells in complete_rows)]
    for row_index, row in enumerate(rows):
        filled = [cell.strip() for cell in row.cells if cell.strip()]
        numbers = [
            cell for cell in filled if is_number(cell) or is_list_literal(cell) or is_geometry_column([cell])
        ]
        if not numbers and [i for i, cell in enumerate(row.cells) if cell.strip()] == used_columns:
            # Either the header alone ends in a delimiter, or every other row does.
            row = row._replace(cells=(row.cells + [""] * width)[:width])
        is_complete = len(row.cells) == width and (
            2 * len(filled) > len(used_columns) or bool(row.cells[-1].strip())
        )
        if not is_complete and len(numbers) < len(filled):
            continue
        below = [other.cells for other in rows[row_index + 1 : row_index + 50] if len(other.cells) == width]
        if is_complete and (options.header or not numbers or _has_name_above_numbers(row.cells, below)):
            return row
        if is_complete and _is_numeric_header(location, row, below):
            return row
        if row_index:
            raise location.create_error(
                row.first_line,
                f"numbers start here, {width} values a row, but the line above has {len(rows[row_index - 1].cells)}; "
                "give each column a name, and put values that contain the separator in quotes",
            )
        return None
    raise UserError(f"{location.file} has no rows of numbers")


def _has_name_above_numbers(cells: list[str], below: list[list[str]]) -> bool:
    """Return whether a row that contains numbers also has a word that can only be a column name."""
    ignored = MISSING_MARKERS.union(EVENT_FORMAT.operations)
    words = {index: word for index, cell in enumerate(cells) if (word := cell.strip().lower()) not in ignored}
    if {"op", "id"} & set(words.values()):
        return True
    return any(
        not is_number(word) and _has_numbers([row[index] for row in below]) for index, word in words.items()
    )


def _is_numeric_header(location: SourceLocation, row: CsvRow, below: list[list[str]]) -> bool:
    """Return whether the numbers in `row` name the columns, as years, wavelengths and array indices do.

    Raises:
        UserError: If the row is unlike the rows `below` it, but not enough to exclude that it is a point.
    """
    indices = [index for index, cell in enumerate(row.cells) if _PLAIN_NUMBER.fullmatch(cell.strip())]
    values = _parse_plain_numbers(row.cells, indices) or []
    if len(values) < 2 or len(set(values)) < len(values):
        return False
    others = [numbers for cells in below if (numbers := _parse_plain_numbers(cells, indices))]
    if not row.cells[0].strip() and len(below) > 1 and _is_row_label_column([cells[0] for cells in below]):
        return True  # pandas leaves the cell above its index empty
    has_no_decimals = all(row.cells[index].strip().lstrip("-").isdecimal() for index in indices)
    has_other_format = has_no_decimals and any(
        "." in cells[i] or "," in cells[i] for cells in below for i in indices
    )
    is_outlier = len(others) > 2 and all(
        max(min(column) - value, value - max(column)) > max(column) - min(column)
        for value, column in zip(values, zip(*others, strict=True), strict=True)
    )
    if _is_year_sequence(values):
        if 2 * sum(all(map(_is_year, numbers)) for numbers in others) > len(others):
            return False
        is_header, is_ambiguous = has_other_format or is_outlier or len(values) > 2, True
    elif has_no_decimals and values == list(range(len(values))):
        is_header, is_ambiguous = has_other_format or is_outlier, True
    elif _is_axis_sequence(values) and 2 * sum(map(_is_axis_sequence, others)) < len(others):
        is_header, is_ambiguous = is_outlier, has_other_format and len(others) > 2
    else:
        has_label = any(not is_number(cell) and not is_missing(cell) for cell in row.cells)
        is_header, is_ambiguous = False, is_outlier and has_no_decimals and has_label and has_other_format
    if is_header or not is_ambiguous:
        return is_header
    raise location.create_error(
        row.first_line, "this could be a header or a point; pass --header or --no-header"
    )


def _parse_plain_numbers(cells: list[str], indices: list[int]) -> list[float] | None:
    try:
        return [float(cells[index].replace(",", ".")) for index in indices]
    except ValueError:
        return None


def _is_row_label_column(cells: list[str]) -> bool:
    """Return whether `cells` are distinct words, or the integers from 0."""
    is_text = len(set(cells)) == len(cells) and not any(is_number(cell) or is_missing(cell) for cell in cells)
    return is_text or cells == [str(index) for index in range(len(cells))]


def _is_year(value: float) -> bool:
    return value.is_integer() and _YEAR_RANGE[0] <= value <= _YEAR_RANGE[1]


def _is_year_sequence(values: list[float]) -> bool:
    return all(map(_is_year, values)) and sorted(values) in (values, values[::-1])


def _is_axis_sequence(values: list[float]) -> bool:
    """Return whether `values` are at least three evenly spaced numbers, or many strictly monotonic ones."""
    steps = [round(after - before, 9) for before, after in pairwise(values)]
    is_monotonic = min(steps) > 0 or max(steps) < 0
    return is_monotonic and (len(values) >= _MIN_MONOTONIC_COUNT or (len(steps) > 1 and len(set(steps)) == 1))


def _has_numbers(cells: Sequence[str]) -> bool:
    present = [cell for cell in cells if not is_missing(cell)]
    return bool(present) and is_numeric_column(present)
