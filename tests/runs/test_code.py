"""Every piece of a user's code has a hash that an edit changes."""

import functools
import importlib
import runpy

import pytest

from offbeat.config import load_config
from offbeat.runs.code import code_hashes

NAMED = "mine.py:f"
PLACES = [
    {"reward": ["exact", NAMED]},
    {"tools": [NAMED]},
    {"environment": NAMED},
    {"environment": {"shop": NAMED}},
    {"gym": NAMED},
    {"agent": NAMED},
    {"data.train": NAMED},
    {"data.eval": {"fresh": NAMED}},
    {"data.mix": {"one": {"source": NAMED}}},
    {"data.mix": {"one": {"source": "arithmetic", "reward": NAMED}}},
    *({f"algorithm.{role}": NAMED} for role in ("advantage", "mask", "weight")),
]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("settings", PLACES, ids=str)
def test_a_file_counts_wherever_it_is_named(tmp_path, settings):
    (tmp_path / "mine.py").write_text("raise SystemExit")
    before = code_hashes(load_config(settings))
    (tmp_path / "mine.py").write_text("def f(:")
    assert before.keys() == {"mine.py"} and code_hashes(load_config(settings)) != before


def test_the_neighbours_that_a_file_imports_count_and_no_others(tmp_path):
    (tmp_path / "maps").mkdir()
    files = {
        "mine.py": "import json, rules\ndef f():\n    from maps import small",
        "rules.py": "import mine",
        "maps/small.py": "from .walls import WIDTH\nfrom . import doors",
        "maps/walls.py": "",
        "maps/doors.py": "",
    }
    for name, text in (files | {"maps/large.py": "", "plots.py": ""}).items():
        (tmp_path / name).write_text(text)
    assert code_hashes(load_config({"gym": NAMED})).keys() == files.keys()


def test_two_files_of_one_name_both_count(tmp_path):
    config, seen = load_config({"environment": {"a": f"a/{NAMED}", "b": f"b/{NAMED}"}}), set()
    for text, folder in enumerate("abab"):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "mine.py").write_text(str(text))
        seen.add(code_hashes(config)["mine.py"])
    assert len(seen) == 4


def test_an_imported_object_counts_with_its_whole_file(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (file := tmp_path / "an_imported_game.py").write_text("SIZE = 1\nclass Game: pass")
    config = load_config({"gym": functools.partial(importlib.import_module(file.stem).Game)})
    before = code_hashes(config)
    file.write_text("SIZE = 2\nclass Game: pass")
    assert before.keys() == {file.name} and code_hashes(config) != before


def test_in_a_script_only_the_definition_counts(tmp_path):
    def hashes(seed, prize):
        script = tmp_path / f"script{seed}{prize}.py"
        script.write_text(f"seed = {seed}\nclass Game:\n    def step(self):\n        return {prize}\n")
        return code_hashes(load_config({"gym": runpy.run_path(script, run_name="__main__")["Game"]}))

    assert hashes(0, 1) == hashes(1, 1) != hashes(0, 2)
