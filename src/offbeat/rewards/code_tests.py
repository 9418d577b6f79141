"""This module reads a row's tests in the forms in which code sets are published. It runs nothing."""

import ast
import builtins
import collections
import contextlib
import functools
import itertools
import json
import math
import symtable
import sys
import textwrap
import threading
import typing
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from offbeat.chat.literals import typed
from offbeat.records import Problem
from offbeat.rewards.sandboxed import BadGold, cells_of, code_blocks

PYTHON = ("python", "python3", "py", "py3")

_SOURCE = "<row>"
warnings.filterwarnings("ignore", module=_SOURCE)  # of escapes such as "\d"
_PARSING = threading.Lock()  # some releases of Python cannot build two syntax trees at once

# Tests often lean on the imports of the reference solution. They get their own, since `isclose` decides a verdict.
_IMPORTS = {
    name: f"from {module.__name__} import {name}"
    for module in (typing, functools, itertools, collections, math)
    for name in dir(module)
    if not name.startswith("_")
}
_IMPORTS |= {name: f"import {name}" for name in (*sys.stdlib_module_names, "numpy", "pytest")}
_IMPORTS |= {"np": "import numpy as np", "deepcopy": "from copy import deepcopy"}
_RUN_TEST_CASES = """
import unittest as _unittest
_unittest.defaultTestLoader.loadTestsFromTestCase({}).debug()"""


@dataclass(frozen=True)
class Assertions:
    """These tests call the solution's functions."""

    source: str
    wanted: list[str]  # the names that they take from the solution
    prelude: list[str]  # the imports and helpers that they use besides
    start: str = ""  # HumanEval's prompt, which the solution may continue
    example: str | None = None  # the test that the prompt may show
    reference: str | None = None


@dataclass(frozen=True)
class Cases:
    """These tests give a program its standard input, and compare what it prints."""

    inputs: list[str]
    outputs: list[str]
    reference: str | None = None


def parse(source: str) -> ast.Module:
    with _PARSING:
        return ast.parse(source, _SOURCE)


def tests_of(problem: Problem) -> Assertions | Cases | None:
    """Reads a row's tests, or returns None if it has none. They may also lie in its gold, as text or JSON."""
    cells = cells_of(problem)
    gold = problem.answer_as_written or problem.answer or ""
    for holder in (gold, cells.get("input_output")):
        inner = _decoded(holder)
        cells = {**inner, **cells} if isinstance(inner, dict) else cells
    solutions = (cells.get(name) for name in ("code", "canonical_solution", "solution", "solutions"))
    reference = next((text for cell in solutions for text in _texts(cell)), None)
    if reference and "```" in reference:
        reference = "".join(code_blocks(reference, PYTHON)[-1:])
    listed = next(filter(None, (_texts(cells.get(name)) for name in ("test_list", "test", "tests"))), None)
    if not listed and (cases := _cases(cells, reference)):
        return cases
    listed = listed or [text for text in problem.accepted or _texts(gold) if "assert " in text]
    try:
        return _assertions(listed, cells, reference) if listed else None
    except (SyntaxError, ValueError) as error:
        raise BadGold(f"its tests are not Python: {error}") from None


def _decoded(cell: Any) -> Any:
    """Reads a list or a mapping from the text that a CSV must hold it as."""
    return typed(cell) if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")) else cell


def _texts(cell: Any) -> list[str]:
    items = cell if isinstance(cell := _decoded(cell), list | tuple) else [cell]
    return [item for item in items if isinstance(item, str) and item.strip()]


def _cases(cells: Mapping[str, Any], reference: str | None) -> Cases | None:
    if cells.get("inputs") is None or cells.get("outputs") is None:
        return None
    if cells.get("fn_name"):
        raise BadGold("its inputs are arguments for fn_name. Write them as assertions in test_list")
    lists = (_decoded(cells[name]) for name in ("inputs", "outputs"))
    inputs, outputs = (
        [_lines(case) for case in one] if isinstance(one, list) else [_lines(one)] for one in lists
    )
    if len(inputs) != len(outputs):
        raise BadGold(f"it has {len(inputs)} inputs, but {len(outputs)} outputs")
    if outputs and not "".join(outputs).strip():
        raise BadGold("its outputs are all empty, so a program that does nothing would pass")
    return Cases(inputs, outputs, reference) if outputs else None


def _lines(case: Any) -> str:
    return "\n".join(map(str, case)) if isinstance(case, list) else "" if case is None else str(case)


def _assertions(listed: list[str], cells: Mapping[str, Any], reference: str | None) -> Assertions:
    entry, start = "".join(_texts(cells.get("entry_point"))).strip(), ""
    if entry and isinstance(prompt := cells.get("prompt"), str) and completed(prompt):
        start = prompt
    setup = [*_texts(cells.get("test_imports")), *_texts(cells.get("test_setup_code"))]
    tree = parse(text := "\n".join(textwrap.dedent(one) for one in (*setup, *listed)))
    # Tests that import from a module `solution` get those names like any others.
    tree.body = [
        one for one in tree.body if not (isinstance(one, ast.ImportFrom) and one.module == "solution")
    ]
    source = "\n".join([ast.unparse(tree), *_calls_to_start(tree, entry)])
    given = completed(start) or ""
    own = defined_names(reference or "") - defined_names(given) | defined_names(f"{entry.split('(')[0]} = 0")
    imports = [
        ast.unparse(one) for one in _body(reference or "") if isinstance(one, ast.Import | ast.ImportFrom)
    ]
    known = {*dir(builtins), *_IMPORTS, *_bound_names("\n".join([*imports, given]))}
    free = _free_names(source)
    wanted = [name for name in free if name in own or name not in known]
    if not wanted:  # the task is to write a function such as `sum` or `gcd`
        calls = (one.func for one in ast.walk(tree.body[-1]) if isinstance(one, ast.Call))
        wanted = [one.id for one in calls if isinstance(one, ast.Name) and one.id in free][-1:]
    if not wanted:
        raise BadGold("its tests call nothing that a solution could define")
    implied = [_IMPORTS[name] for name in free if name in _IMPORTS and name not in (*wanted, *dir(builtins))]
    asserts = [one for one in tree.body if isinstance(one, ast.Assert)]
    # To show a row's only test would be to show all that has to be returned.
    example = ast.get_source_segment(text, asserts[0]) if len(asserts) > 1 else None
    return Assertions(source, wanted, [*implied, *imports, given], start, example, reference)


def _calls_to_start(tree: ast.Module, entry: str) -> Iterator[str]:
    """Calls the tests that the source only defines: HumanEval's `check`, and those for pytest or unittest."""
    used = {one.id for one in ast.walk(tree) if isinstance(one, ast.Name)}
    for one in tree.body:
        if not isinstance(one, ast.FunctionDef | ast.ClassDef) or one.name in used:
            continue
        if isinstance(one, ast.ClassDef):
            if any("TestCase" in ast.unparse(base) for base in one.bases):
                yield _RUN_TEST_CASES.format(one.name)
            elif one.name.startswith("Test"):
                methods = (method.name for method in one.body if isinstance(method, ast.FunctionDef))
                yield from (f"{one.name}().{name}()" for name in methods if name.startswith("test"))
        elif one.name == "check" and entry:
            yield f"check({entry})"
        elif one.name.startswith("test"):
            if one.args.args:
                raise BadGold(f"{one.name} takes arguments, which only pytest could give it")
            yield f"{one.name}()"


def completed(start: str) -> str | None:
    """Returns a prompt that is the start of a program as a whole program, or None if it is no Python."""
    return next((text for text in (start, f"{start.rstrip()}\n{' ' * 16}pass") if _body(text)), None)


def _body(source: str) -> list[ast.stmt]:
    with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        return parse(source).body
    return []


def defined_names(source: str) -> set[str]:
    """Lists the functions, classes and variables at the top of a program."""
    body = _body(source)
    targets = (target for one in body if isinstance(one, ast.Assign) for target in one.targets)
    named = {
        one.name for one in body if isinstance(one, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
    }
    return named | {target.id for target in targets if isinstance(target, ast.Name)}


def _bound_names(source: str) -> set[str]:
    return {
        one.get_name() for one in symtable.symtable(source, _SOURCE, "exec").get_symbols() if one.is_local()
    }


def _free_names(source: str) -> list[str]:
    """Lists the names that a program uses and does not define."""
    tables = [symtable.symtable(source, _SOURCE, "exec")]
    for table in tables:
        tables += table.get_children()
    used = (one.get_name() for table in tables for one in table.get_symbols() if one.is_global())
    bound = _bound_names(source)
    return [name for name in dict.fromkeys(used) if name not in bound]


def as_gold(tests: Assertions | Cases) -> str:
    """Writes tests as a problem's gold, for people to read."""
    if isinstance(tests, Assertions):
        return tests.source
    return f"{json.dumps(tests.inputs[0][:200])} gives {json.dumps(tests.outputs[0][:200])} (1 of {len(tests.inputs)})"
