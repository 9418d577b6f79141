import datetime
import json
from pathlib import Path

import numpy

from offbeat.formats.batches import from_line, to_line
from offbeat.formats.cells import ROW_CHARACTERS, is_left_out, stored_row
from offbeat.formats.lines import answer_lines, rollout_lines
from offbeat.records import Batch, Group, Problem, Segment, Trajectory
from offbeat.runs.files import to_json
from offbeat.samples import Picture

PLAIN = {"question": "é\ud800?", "level": 3, "tests": [{"in": "1"}], "none": None, "essay": "x" * 6000}
ODD = {"day": datetime.date(2020, 1, 2), "nan": [float("nan")], "array": numpy.arange(2), 7: (1, 2)}
ODD["photo"] = Picture("ab", (1, 1), "png", name="cat.png")
HEAVY = {"book": "y" * 10**6, "page": "z" * 7000, "blob": {"bytes": b"\0"}, "client": object()}


def test_a_row_keeps_its_data_and_leaves_out_what_is_huge_or_binary():
    row = stored_row(PLAIN | ODD | HEAVY)
    odd = {"day": "2020-01-02", "nan": [None], "array": [0, 1], "7": [1, 2], "photo": "cat.png"}
    assert {name: cell for name, cell in row.items() if not is_left_out(cell)} == PLAIN | odd
    assert row["book"].startswith("[left out: 1,000,002 characters") and len(to_json(row)) < ROW_CHARACTERS
    assert stored_row({"book": "w" * 10**6})["book"] != row["book"]


def test_a_batch_that_waited_on_disk_logs_the_same_lines():
    problem = Problem("Why?", "1", PLAIN | ODD | HEAVY)
    groups = [Group(problem, [Trajectory.of_answer(problem, "So.", Segment([1], [2], [-1.0]))])]
    waited = from_line(json.loads(to_json(to_line(batch := Batch(0, 0, groups)))), Path())
    (line,) = rollout_lines(batch)
    assert list(map(to_json, rollout_lines(waited))) == [to_json(line)]
    assert line["row"] == next(answer_lines(groups, True))["row"] == stored_row(problem.columns)
