"""Text files as blocks of complete lines. Blocks stay bytes, so only the selected columns must be UTF-8."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np

from streamproc.files.source import LineNumbers, SourceLocation

BLOCK_BYTES = 4 << 20
MAX_LINE_BYTES = 16 << 20


@dataclass(frozen=True)
class TextBlock:
    """Lines that each end in a line feed, and the number that each has in its file."""

    data: bytes
    lines: LineNumbers

    @property
    def line_count(self) -> int:
        return len(self.lines)

    def skip_through(self, line_number: int) -> TextBlock:
        """Return the lines whose numbers are above `line_number`."""
        count = int(np.searchsorted(self.lines[:line_number], line_number, side="right"))
        return TextBlock(self.data.split(b"\n", count)[-1], self.lines[count:])

    def drop_blank_lines(self, delimiter: str = "") -> TextBlock:
        """Return the lines that hold more than whitespace and `delimiter`."""
        codes, offsets = np.frombuffer(self.data, np.uint8), self._find_line_offsets()
        is_content = np.ones(256, bool)
        is_content[list(f" \t\n{delimiter}".encode())] = False
        if is_content[codes[offsets[:-1]]].all():
            return self
        is_kept = np.logical_or.reduceat(is_content[codes], offsets[:-1])
        if is_kept.all():
            return self
        lines = np.arange(self.lines.start, self.lines.stop) if isinstance(self.lines, range) else self.lines
        return TextBlock(codes[np.repeat(is_kept, np.diff(offsets))].tobytes(), lines[is_kept])

    def split_lines(self, max_line_count: int) -> Iterator[TextBlock]:
        """Yield consecutive blocks of at most `max_line_count` lines."""
        if self.line_count <= max_line_count:
            yield self
            return
        offsets = self._find_line_offsets()
        for start in range(0, self.line_count, max_line_count):
            stop = min(start + max_line_count, self.line_count)
            yield TextBlock(self.data[offsets[start] : offsets[stop]], self.lines[start:stop])

    def _find_line_offsets(self) -> np.ndarray:
        """Return the byte offset of each line's start, followed by the length of `data`."""
        return np.concatenate([[0], np.flatnonzero(np.frombuffer(self.data, np.uint8) == ord("\n")) + 1])


def decode_text(data: bytes) -> str:
    """Decode UTF-8, and escape invalid bytes as surrogates."""
    return data.decode(errors="surrogateescape")


def read_blocks(stream: IO[bytes], location: SourceLocation) -> Iterator[TextBlock]:
    """Yield the lines of `stream` in blocks of about `BLOCK_BYTES`, with line breaks normalized.

    Raises:
        UserError: If a line is longer than `MAX_LINE_BYTES`.
    """
    line_number, pending = 1, stream.read(3).removeprefix(codecs.BOM_UTF8)
    while (chunk := stream.read(BLOCK_BYTES)) or pending:
        data = pending + chunk
        if len(chunk) < BLOCK_BYTES:  # the end of the file
            end = len(data)
        else:
            # A carriage return in the last byte may be the first half of CRLF.
            end = max(data.rfind(b"\n"), data.rfind(b"\r", max(data.rfind(b"\n"), 0), -1)) + 1
            if not end and len(data) > MAX_LINE_BYTES:
                reason = f"the line is longer than {MAX_LINE_BYTES >> 20} MB; write one row on each line"
                raise location.create_error(line_number, reason)
            if len(data) <= MAX_LINE_BYTES:  # a quote that stays open for longer is an unmatched one
                end = _find_unquoted_line_end(data, end)
        data, pending = data[:end], data[end:]
        if data:
            if b"\r" in data:
                data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            data = data if data.endswith(b"\n") else data + b"\n"
            line_count = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
            yield TextBlock(data, range(line_number, line_number + line_count))
            line_number += line_count


def read_first_block(blocks: Iterator[TextBlock]) -> TextBlock:
    """Consume the first block's worth of non-blank lines, so that blank ones cannot empty the sample."""
    parts: list[TextBlock] = []
    byte_count = 0
    for block in blocks:
        parts.append(nonblank := block.drop_blank_lines())
        byte_count += len(nonblank.data)
        if byte_count >= BLOCK_BYTES // 2:
            break
    if len(parts) < 2:
        return parts[0] if parts else TextBlock(b"", range(0))
    return TextBlock(b"".join(part.data for part in parts), np.concatenate([part.lines for part in parts]))


def _find_unquoted_line_end(data: bytes, end: int) -> int:
    """Return the last line end, up to offset `end`, that has an even number of quotes before it, or 0."""
    if b'"' not in data:
        return end
    is_quote = np.frombuffer(data, np.uint8, end) == ord('"')
    if np.count_nonzero(is_quote) % 2 == 0:
        return end
    is_unquoted_break = (np.frombuffer(data, np.uint8, end) == ord("\n")) & ~np.logical_xor.accumulate(
        is_quote
    )
    return int(np.flatnonzero(is_unquoted_break).max(initial=-1)) + 1
