"""This module reads Parquet, and CSV, TSV and Excel sheets as people save them."""

import csv
import itertools
import re
import statistics
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from offbeat.config.fields import shown
from offbeat.config.sources import without_padding
from offbeat.data.rows import (
    FENCE,
    MAX_COLUMNS,
    MAX_ROW_CHARS,
    Rows,
    SemicolonRow,
    check_limits,
    check_packing,
    is_blank,
    read_lines,
    too_long,
    too_wide,
)
from offbeat.errors import InputError
from offbeat.formats.upgrades import reading_as_released

Line = tuple[str, Sequence[Any]]  # the origin and cells of one line of a table

_SAMPLE = 50  # records looked at to find the delimiter and the header
_RULE = re.compile(r":?-{3,}:?")  # a cell of the line under a Markdown table's header
MAX_SHEET_ROWS = 1_048_576  # Excel's own limit
MAX_PARQUET_ROWS = 100_000_000
MAX_EMPTY_CELLS = 10_000_000  # beyond 100 for each filled one; a file can imply them without holding them


def read_csv(path: Path) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    marks = "\t,;" if re.search(r"\.(tsv|txt)", path.name.lower()) else ",;\t|"
    delimiter = max(marks, key=lambda mark: _delimiter_score(path, mark))
    rows = _rows_under_header(_inside_fences(_csv_records(path, delimiter)))
    return ((origin, SemicolonRow(row)) for origin, row in rows) if delimiter == ";" else rows


def _inside_fences(records: Iterable[Line]) -> Iterator[Line]:
    """Leaves out Markdown's fences, and the remarks between a closing fence and the next opening one."""
    fences = 0
    for origin, cells in records:
        if cells and FENCE.fullmatch(cells[0]) and not any(cells[1:]):
            fences += 1
        elif fences % 2 or not fences:
            yield origin, cells


def _delimiter_score(path: Path, delimiter: str) -> float:
    """Scores a delimiter by the share of the first records that it cuts into as many cells as the header has.

    `csv.Sniffer` is no use here: it counts characters, and prose and LaTeX are full of commas.
    """
    reader = csv.reader(read_lines(path), delimiter=delimiter, skipinitialspace=True)
    try:
        widths = [len(cells) for cells in itertools.islice(filter(None, reader), _SAMPLE)]
    except csv.Error:
        return 0.0
    if max(widths, default=0) < 2:
        return 0.0
    [(width, count)] = Counter(width for width in widths if width > 1).most_common(1)
    return count / len(widths) + (widths[0] == width) + (widths[0] > 1) / 2


def _csv_records(path: Path, delimiter: str) -> Iterator[Line]:
    reader = csv.reader(read_lines(path), delimiter=delimiter, skipinitialspace=True, strict=True)
    name, start = path.name, 1
    try:
        for cells in reader:
            origin = f"{name} line {start}"
            if len(cells) > MAX_COLUMNS and any(cells[MAX_COLUMNS:]):
                raise too_wide(origin)
            if reader.line_num > start and sum(map(len, cells)) > MAX_ROW_CHARS:
                raise too_long(origin)
            if start > 1 or not re.fullmatch(r"sep=.?", "".join(cells)):  # Excel's note of the delimiter
                yield origin, cells
            start = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(f"{name} line {start}") from None
        raise InputError(
            f"{name} line {start} has a stray or unclosed quote ({error}). "
            'Put the whole cell in quotes, and double each " inside it.'
        ) from None


def _rows_under_header(records: Iterable[Line]) -> Rows:
    tidied = ((origin, [_tidy(cell) for cell in cells]) for origin, cells in records)
    filled = (record for record in tidied if _filled(record[1]))
    empty = 0
    sample = list(itertools.islice(filled, _SAMPLE))
    if not sample:
        return
    at = _header_position([cells for _, cells in sample])
    header_origin, header = sample[at]
    names = [str(cell) for cell in header]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{header_origin}: the header names {shown(repeated[0])} twice. Rename one of them.")
    for origin, cells in itertools.chain(sample[at + 1 :], filled):
        if cells == header or _is_rule(cells):  # files that were joined, or pages of an export
            continue
        if (empty := empty + len(names) - 101 * _filled(cells)) > MAX_EMPTY_CELLS:
            raise _too_empty(origin)
        if _filled(cells[len(names) :]):
            raise InputError(
                f"{origin} has {len(cells)} cells, but the header ({header_origin}) has {len(names)}. "
                "Name every column, and put quotes around cells that hold the delimiter."
            )
        pairs = itertools.zip_longest(names, cells, fillvalue="")
        yield origin, {name: cell for name, cell in pairs if name}


def _is_rule(cells: Sequence[Any]) -> bool:
    return all(not cell or _RULE.fullmatch(str(cell)) for cell in cells) and any(cells)


def _too_empty(origin: str) -> InputError:
    return InputError(
        f"By {origin}, the table is over the limit of {MAX_EMPTY_CELLS:,} empty cells. Delete its unused columns."
    )


def _tidy(cell: Any) -> Any:
    return cell.strip() if isinstance(cell, str) else "" if cell is None else cell


def _filled(cells: Sequence[Any]) -> int:
    return len(cells) - cells.count("")


def _header_position(sample: Sequence[Sequence[Any]]) -> int:
    """Finds the header, below any titles and notes, which fill one cell or under half as many as rows do."""
    usual = statistics.median_high(map(_filled, sample))
    if statistics.median_high(map(len, sample)) == 1:
        return 0
    return next((at for at, cells in enumerate(sample) if _filled(cells) >= max(2, usual / 2)), 0)


def read_xlsx(path: Path, split_names: Sequence[str]) -> Rows:
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        check_packing(path.name, path.stat().st_size, sum(part.file_size for part in archive.filelist))
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
        sheet = _choose_sheet(book.worksheets, split_names, path.name)
        name = path.name if len(book.worksheets) == 1 else f"{path.name} sheet {sheet.title}"
        for origin, row in _rows_under_header(_sheet_records(sheet, name)):
            check_limits(row, origin)
            yield origin, row


def _sheet_records(sheet: Any, name: str) -> Iterator[Line]:
    """Yields the rows that hold something. openpyxl makes up every row and cell that the file skips."""
    empty = 0
    for number, cells in enumerate(sheet.iter_rows(values_only=True), 1):
        if number > MAX_SHEET_ROWS:
            raise InputError(f"{name} has a cell past the limit of {MAX_SHEET_ROWS:,} rows. Delete it.")
        filled = len(cells) - cells.count(None)
        if (empty := empty + len(cells) - 101 * filled) > MAX_EMPTY_CELLS:
            raise _too_empty(f"{name} row {number}")
        if filled:
            yield f"{name} row {number}", cells


def _choose_sheet(sheets: Sequence[Any], split_names: Sequence[str], name: str) -> Any:
    for sheet in sheets:
        sheet.reset_dimensions()  # some writers record a wrong size, and rows past it would be lost
    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    named = [sheet for split in split_names for sheet in visible if sheet.title.strip().lower() == split]
    tables = named[:1] or [sheet for sheet in visible if _is_table(sheet)] or visible[:1]
    if len(tables) > 1:
        raise InputError(
            f"{name} has several sheets of data ({', '.join(sheet.title for sheet in tables)}). "
            f"Name the one to read {split_names[0]}, or save it as a file of its own."
        )
    return tables[0]


def _is_table(sheet: Any) -> bool:
    lines = sheet.iter_rows(max_row=_SAMPLE, values_only=True)
    return sum(sum(not is_blank(cell) for cell in cells) > 1 for cells in lines) > 1


def read_parquet(path: Path) -> Rows:
    import pyarrow.parquet

    name, numbers = path.name, itertools.count(1)
    with pyarrow.parquet.ParquetFile(path) as file:
        if file.metadata.num_columns > MAX_COLUMNS:
            raise too_wide(name)
        if file.metadata.num_rows > MAX_PARQUET_ROWS:
            raise InputError(f"{name} is over the limit of {MAX_PARQUET_ROWS:,} rows. Keep a part of it.")
        for batch in file.iter_batches(batch_size=1024):
            large = batch.nbytes > MAX_ROW_CHARS
            for at, row in enumerate(batch.to_pylist()):
                origin = f"{name} row {next(numbers)}"
                if large or at == 0:  # the rows of a batch share their nesting
                    check_limits(row, origin)
                yield origin, row if reading_as_released.get() else without_padding(row)
