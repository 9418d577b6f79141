"""Files as people save them give the same problems as a clean file, or a message naming the cause."""

import csv
import datetime
import gzip
import io
import json
import zipfile

import numpy as np
import openpyxl
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offbeat.config import Data
from offbeat.data import load_data, load_problems, read_rows, tables, write_rows
from offbeat.data.rows import MAX_NESTING, MAX_ROW_CHARS
from offbeat.errors import InputError

PAIRS = [("What is 20 + 7?", "27"), ('Zoë says "500, twice";\nhow many?', "1000"), ("Half of 5?", "2.5")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def table(rows=PAIRS, header=("question", "answer"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def save(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def pairs(source, role="train"):
    source = source if isinstance(source, dict) else str(source)
    return [(problem.prompt, problem.answer) for problem in load_problems(source, Data(), role)]


SAVED = {
    "clean.jsonl": JSONL,
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "crlf-and-blanks.jsonl": "\r\n" + JSONL.replace("\n", "\r\n \r\n"),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": 2, "data": ROWS}),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "clean.csv": table(),
    "UPPER.CSV": table(),
    "bom.csv": table().encode("utf-8-sig"),
    "utf16.tsv": table(delimiter="\t").encode("utf-16"),
    "unicode-text.txt": table(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "lines.txt": JSONL,
    "fenced.csv": f"Here it is:\n```csv\n{table()}```\nTell me if you need more.\n",
    "closing-fence.csv": table() + "```",
    "fenced.jsonl": f"```jsonl\n{JSONL}```\n",
    "fenced.json": f"```json\n{json.dumps(ROWS, indent=2)}\n```\n",
    "markdown.csv": table(
        [("", "---", ":---:", "")] + [("", *p, "") for p in PAIRS], ("", *ROWS[0], ""), delimiter="|"
    ),
    "semicolon-numbers.csv": table(delimiter=";").replace("1000", "1,000"),
    "crlf.csv": table().replace("\n", "\r\n"),
    "semicolons.csv": table(delimiter=";"),
    "sep.csv": "sep=;\n" + table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "header.csv": table(header=(" Question", "ANSWER ")),
    "blanks.csv": "\n" + table([(), PAIRS[0], ("", ""), *PAIRS[1:], ()]),
    "title.csv": "Week 3 quiz\n\n" + table(),
    "padded-title.csv": "Week 3 quiz;\n;\n" + table(delimiter=";"),
    "index.csv": table([(n, *pair) for n, pair in enumerate(PAIRS)], ("", "question", "answer")),
    "joined.csv": table(PAIRS[:1]) + "\ufeff" + table(PAIRS[1:]),
    "numbers.csv": table(zip([question for question, _ in PAIRS], ["27.0", "1,000", "2.5"], strict=True)),
    "packed.csv.gz": gzip.compress(table().encode("utf-16")),
}


@pytest.mark.parametrize("name", SAVED)
def test_saved_file_reads_as_the_clean_one(tmp_path, name):
    assert pairs(save(tmp_path, name, SAVED[name])) == PAIRS


REFUSED = {
    "cut.jsonl": (JSONL + '{"question": "a', "cut.jsonl line 4 is not valid JSON"),
    "latex.jsonl": (r'{"question": "\sqrt{4}"}', "line 1 .* Double each backslash"),
    "twice.jsonl": ('{"question": "a", "answer": 1, "answer": 2}', "line 1 .* 'answer' comes twice"),
    "scalar.jsonl": (JSONL + "7\n", "line 4 holds 7"),
    "comma.json": ('[\n{"question": "a"},\n]', "comma.json line [23] is not valid JSON"),
    "splits.json": (json.dumps({"train": ROWS, "test": ROWS}), r"several lists of rows \(train, test\)"),
    "empty.jsonl": ("", "holds no rows"),
    "header-only.csv": ("question,answer\n", "holds no rows"),
    "windows.csv": (table().encode("cp1252"), "Save it as UTF-8"),
    "ragged.csv": ("question,answer\na,1\nb, c,2\nd,3\n", "line 3 has 3 cells"),
    "quote.csv": ('question,answer\na,1\n"b,2\nc,3\n', "line 3 has a stray or unclosed quote"),
    "same.csv": ("question,answer,answer\na,1,2\n", "names 'answer' twice"),
    "decimal.csv": ("question;answer\na;27\nb;2,5\n", "line 3: the answer 2,5 could be one number or two"),
    "percent.csv": ("question;answer\na;50%\nb;2,500\n", "line 3: the answer 2,500 could have thousands"),
    "points.csv": ("question;answer\na;x^2\nb;2.500\n", "line 3: the answer 2.500 could have thousands"),
    "narrow.csv": ("question;answer\na;1\u202f234,5\nb;2\n", "line 2: .* could be one number or two"),
    "odd.txt": ("question\tanswer\na\tn/a\nb\t50%\nc\t2,5 kg\n", "line 4: .* could be one number or two"),
    "wide.csv": (",".join(map(str, range(100_000))), "line 1 is over the limit of 10,000 columns"),
    "wide.jsonl": (json.dumps(dict.fromkeys(range(10_001))), "over the limit of 10,000 columns"),
    "blank.jsonl.gz": (gzip.compress(b"\n" * 10**7) * 100, "over 500 times its size"),
    "accounts.csv": ("question,answer\na,27\nb,(7)\n", "line 3: .* may be a negative number"),
    "spaces.csv": ("question,answer\na,27\nb,2 469\n", "line 3: .* could be one number or several"),
    "total.csv": ("question,answer\na,27\nTotal,27\n", "line 3 is a row of totals"),
    "unfilled.csv": ("id,question,answer\n1,,27\n", "column question of .* is empty"),
    "no-prompt.csv": ("question,answer\na,1\n,2\n", "line 3 has no prompt"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], "Cannot read .* damaged"),
    "text.parquet": (JSONL, "Cannot read .* as .parquet"),
    "text.xlsx": (JSONL, "Cannot read .* as .xlsx"),
    "rows.pkl": ("", "no format that can be read"),
    "deep.jsonl": ('{"question": ' + "[" * 100_000, "line 1 nests deeper"),
    "deep.json": ('[{"question": ' + "[" * MAX_NESTING + "]" * MAX_NESTING + "}]", "item 1 nests deeper"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_bad_file_is_refused_with_its_cause(tmp_path, name):
    content, message = REFUSED[name]
    with pytest.raises(InputError, match=message):
        pairs(save(tmp_path, name, content))


def test_a_table_that_only_implies_its_cells_is_refused(tmp_path, monkeypatch):
    """Reaching the real limit takes ten seconds. Each row here adds 4,899 empty cells beyond its allowance."""
    assert tables.MAX_EMPTY_CELLS == 10_000_000
    monkeypatch.setattr(tables, "MAX_EMPTY_CELLS", 100_000)
    with pytest.raises(InputError, match="line 22, the table is over the limit of 100,000 empty cells"):
        pairs(save(tmp_path, "hollow.csv", ",".join(map(str, range(5000))) + "\n" + "a\n" * 9999))


@pytest.mark.parametrize(
    ("name", "frame"),
    [
        ("a.jsonl", '{"question": "%s"}'),
        ("a.json", '[{"question": "%s"}]'),
        ("a.csv", "question,answer\n%s,1"),
    ],
)
def test_row_over_the_size_limit_is_refused(tmp_path, name, frame):
    with pytest.raises(InputError, match="over the limit of 10,000,000 characters"):
        pairs(save(tmp_path, name, frame % ("x" * (MAX_ROW_CHARS + 1))))


def test_text_cells_stay_text_and_origins_are_lines_of_the_file(tmp_path):
    path = save(tmp_path, "a.csv", 'response,gold\n\n"two\nlines",007\nx,1e3\n')
    assert list(read_rows(str(path))) == [
        ("a.csv line 3", {"response": "two\nlines", "gold": "007"}),
        ("a.csv line 5", {"response": "x", "gold": "1e3"}),
    ]


def test_a_list_among_formulas_and_a_fence_inside_a_cell_are_kept(tmp_path):
    rows = [("Run\n```\nf()\n```\nnow", "2,5"), ("b", "x^2")]
    assert pairs(save(tmp_path, "a.csv", table(rows))) == rows


def test_a_sheet_with_a_cell_far_down_is_refused(tmp_path):
    book = openpyxl.Workbook()
    book.active["A7"] = 1
    book.save(sound := io.BytesIO())
    with zipfile.ZipFile(sound) as parts, zipfile.ZipFile(tmp_path / "far.xlsx", "w") as far:
        for name in parts.namelist():
            far.writestr(name, parts.read(name).replace(b'r="7"', b'r="2000000000"'))
    with pytest.raises(InputError, match="limit of 1,048,576 rows"):
        pairs(tmp_path / "far.xlsx")


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert pairs(tmp_path / "a.parquet") == PAIRS


def test_xlsx_skips_notes_and_titles_and_picks_the_sheet(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    book.active.append(["Made in week 3"])
    sheet = book.create_sheet("Quiz")
    for cells in [["Week 3"], [], [None, "Question", "Answer"], *([None, q, float(a)] for q, a in PAIRS)]:
        sheet.append(cells)
    book.save(path)
    assert pairs(path) == PAIRS

    other = book.create_sheet("Test")
    other.append(["question", "answer"])
    other.append(["1 + 1?", 2])
    book.save(path)
    assert pairs(path, "eval") == [("1 + 1?", "2")]
    with pytest.raises(InputError, match=r"several sheets of data \(Quiz, Test\)"):
        pairs(path)


def test_fraction_that_a_spreadsheet_made_a_date_is_refused(tmp_path):
    book = openpyxl.Workbook()
    for cells in [["question", "answer"], ["1 + 1?", 2], ["Half of 1?", datetime.datetime(2025, 1, 2)]]:
        book.active.append(cells)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="row 3: the answer 2025-01-02 is a date"):
        pairs(tmp_path / "a.xlsx")


def test_folder_gives_each_role_its_files_once(tmp_path):
    save(tmp_path, "data/train-0.jsonl", json.dumps(ROWS[0]))
    save(tmp_path, "data/train-0.csv", table(PAIRS[:1]))
    save(tmp_path, "data/train-1.jsonl", json.dumps(ROWS[1]))
    save(tmp_path, "data/test-0.jsonl", json.dumps(ROWS[2]))
    assert pairs(tmp_path) == PAIRS[:2]
    assert pairs(tmp_path, "eval") == pairs({"path": str(tmp_path), "split": "test"}) == PAIRS[2:]


def test_folder_of_several_sets_needs_a_name(tmp_path):
    save(tmp_path, "main/train.jsonl", JSONL)
    save(tmp_path, "hard/train.jsonl", json.dumps(ROWS[0]))
    assert pairs({"path": str(tmp_path), "name": "main"}) == PAIRS
    with pytest.raises(InputError, match=r"several data sets \(hard, main\)"):
        pairs(tmp_path)


def test_missing_source_suggests_the_nearest(tmp_path):
    save(tmp_path, "train.jsonl", JSONL)
    with pytest.raises(InputError, match=r"Did you mean .*train\.jsonl"):
        pairs(tmp_path / "trian.jsonl")
    with pytest.raises(InputError, match="Did you mean arithmetic"):
        pairs("arithmetics")


def test_hub_and_saved_sets(tmp_path, monkeypatch):
    import datasets

    splits = datasets.DatasetDict(
        train=datasets.Dataset.from_list(ROWS), test=datasets.Dataset.from_list(ROWS[:1])
    )

    def load_dataset(path, name, split):
        if (path, name) not in [("someone/quiz", None), ("someone/quiz", "main")]:
            raise FileNotFoundError("No such set")
        return splits[split] if split else splits

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    splits.save_to_disk(tmp_path)
    assert pairs("someone/quiz") == pairs(tmp_path) == PAIRS
    assert (
        pairs("someone/quiz", "eval")
        == pairs({"path": "someone/quiz", "name": "main", "split": "test"})
        == PAIRS[:1]
    )
    with pytest.raises(InputError, match="someone/else cannot be loaded as a hub data set: No such set"):
        pairs("someone/else")


def test_rows_from_memory_keep_their_fingerprint_when_written(tmp_path):
    rows = [{"question": "a", "answer": np.float64(27), "at": (1, np.int64(2)), 3: datetime.date(2025, 1, 2)}]
    write_rows(rows, tmp_path / "rows.jsonl")
    in_memory, on_disk = load_data(Data(train=rows), 0), load_data(Data(train=tmp_path / "rows.jsonl"), 0)
    assert in_memory.fingerprint == on_disk.fingerprint
    assert on_disk.train[0].columns == {"question": "a", "answer": 27, "at": [1, 2], "3": "2025-01-02"}


def test_row_that_cannot_be_stored_is_named(tmp_path):
    with pytest.raises(InputError, match=r"row 2 cannot be stored .* type set"):
        write_rows([{"a": 1}, {"a": {1}}], tmp_path / "rows.jsonl")
    assert not (tmp_path / "rows.jsonl").exists()


cells = st.text(st.sampled_from("ab7é×,;|\t\"' \n\\{"), min_size=1, max_size=12).map(str.strip).filter(bool)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@quick
@given(
    st.lists(st.tuples(cells, cells), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_any_table_round_trips(tmp_path_factory, rows, delimiter, encoding, newline):
    content = table(rows, delimiter=delimiter).replace("\n", newline).encode(encoding)
    path = save(tmp_path_factory.getbasetemp(), "any.csv", content)
    assert [(row["question"], row["answer"]) for _, row in read_rows(str(path))] == rows


@quick
@given(st.lists(st.dictionaries(st.text(), values, max_size=3), max_size=4))
def test_any_rows_round_trip(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "any.jsonl"
    write_rows(rows, path)
    assert [row for _, row in read_rows(str(path))] == rows


@quick
@given(st.sampled_from(sorted(SAVED)), st.integers(0, 200), st.integers(0, 9), st.binary(max_size=4))
def test_damaged_file_gives_problems_or_a_message_naming_it(tmp_path_factory, name, at, cut, junk):
    path = save(tmp_path_factory.getbasetemp(), name, SAVED[name])
    content = path.read_bytes()
    path.write_bytes(content[:at] + junk + content[at + cut :])
    try:
        assert all(prompt for prompt, _ in pairs(path))
    except InputError as error:
        assert name in str(error)


@quick
@given(st.dictionaries(st.sampled_from(["prompt", "question", "body", "answer", "tools", "system"]), values))
def test_any_row_gives_a_text_gold_or_a_message(row):
    try:
        assert isinstance(load_problems([row], Data(), "train")[0].answer, str | None)
    except InputError as error:
        assert "row 1" in str(error) or "data.train" in str(error)
