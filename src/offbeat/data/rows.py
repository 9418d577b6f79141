"""This module holds what every reader shares: the type of a row, its limits, and how bytes become lines."""

import functools
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from offbeat.errors import InputError

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]  # each with its origin, such as "train.jsonl line 7"

MAX_ROW_CHARS = 10_000_000
MAX_NESTING = 64
MAX_COLUMNS = 10_000
MAX_PACKING = 500  # how many times larger a file may be once unpacked; real data stays under 100
SMALL_BYTES = 100_000_000  # up to which it may be packed in any ratio

FENCE = re.compile(r"\s*(?:`{3,}|~{3,})[\w ]*\s*")  # Markdown's, which a chat assistant puts around a file


class SemicolonRow(dict[str, Any]):
    """This row comes from a table with semicolons, whose numbers may have decimal commas."""


def too_wide(origin: str) -> InputError:
    return InputError(f"{origin} is over the limit of {MAX_COLUMNS:,} columns. Keep those that are needed.")


def check_packing(name: str, packed: int, unpacked: int) -> None:
    if unpacked > max(SMALL_BYTES, MAX_PACKING * packed):
        raise InputError(
            f"{name} unpacks to over {MAX_PACKING} times its size, which is the limit. If it is sound, unpack it, "
            "or save it in another format."
        )


def too_long(origin: str) -> InputError:
    return InputError(
        f"{origin} is over the limit of {MAX_ROW_CHARS:,} characters a row. Split or remove it."
    )


def too_deep(origin: str) -> InputError:
    return InputError(f"{origin} nests deeper than the limit of {MAX_NESTING} levels. Flatten or remove it.")


def check_limits(row: Row, origin: str) -> None:
    """Refuses a row that is too long or too deep. It goes level by level, so no cycle can exhaust the stack."""
    size = 0
    level: list[Any] = [row]
    for _ in range(MAX_NESTING):
        below = []
        for container in level:
            size += len(container)
            for item in container.values() if isinstance(container, dict) else container:
                if isinstance(item, str | bytes):
                    size += len(item)
                elif isinstance(item, dict | list | tuple):
                    below.append(item)
            if size > MAX_ROW_CHARS:
                raise too_long(origin)
        if not below:
            return
        level = below
    raise too_deep(origin)


def is_blank(cell: Any) -> bool:
    """Says whether a cell is None, only spaces, or the NaN that pandas puts in empty cells."""
    if isinstance(cell, str):
        return not cell or cell.isspace()
    return cell is None or (isinstance(cell, float) and cell != cell)


@functools.lru_cache(maxsize=2 * MAX_COLUMNS)
def column_name(header: str) -> str:
    """Normalises a header for comparison: " Final Answer" and "finalAnswer" are both "final_answer"."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", header.strip())
    return re.sub(r"[\s_-]+", "_", words).casefold()


def open_text(path: Path) -> TextIO:
    """Opens a file in UTF-8, -16 or -32, gzipped or not, and reads any line ending as a newline."""
    raw: Any = _open_gzip(path) if path.suffix.lower() == ".gz" else path.open("rb")
    try:
        return io.TextIOWrapper(raw, encoding=json.detect_encoding(raw.peek(4)[:4]))
    except BaseException:
        raw.close()
        raise


def _open_gzip(path: Path) -> gzip.GzipFile:
    with path.open("rb") as file:
        head, size = file.read(2**15), path.stat().st_size
    unpacked = len((start := zlib.decompressobj(zlib.MAX_WBITS + 16)).decompress(head))  # 16 asks for gzip
    check_packing(path.name, size, unpacked * size // max(len(head) - len(start.unused_data), 1))
    return gzip.GzipFile(path)


def read_lines(path: Path) -> Iterator[str]:
    """Yields a file's lines. It stops reading at the limit, so a huge line is refused without being held."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 2), ""), 1):
            if len(line) > MAX_ROW_CHARS + 1:
                raise too_long(f"{path.name} line {number}")
            yield line.removeprefix("\ufeff")  # files joined with `cat` keep a byte-order mark each
