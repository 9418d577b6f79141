import contextlib
import json

import pytest

from offbeat.config import Reward, load_config
from offbeat.data import load_data
from offbeat.errors import InputError
from offbeat.records import Problem
from offbeat.rewards import posed
from offbeat.rewards.code import CodeReward

DOUBLE = "def double(x):\n    return 2 * x\n"
MBPP = {
    "text": "Write a function to double a number.",
    "code": DOUBLE,
    "test_setup_code": "",
    "test_list": ["assert double(2) == 4", "assert double(3456) == 6912"],
}
HUMAN_EVAL = {
    "prompt": 'import math\n\ndef half(x):\n    return x / 2\n\ndef double(x):\n    """Doubles."""\n',
    "canonical_solution": "    return 2 * x\n",
    "test": "def check(candidate):\n    for x in (1, 5):\n        assert half(candidate(x)) == x\n",
    "entry_point": "double",
}
STDIN = {"text": "Double it.", "inputs": ["2\n", "3456\n"], "outputs": ["4\n", "6912\n"]}


@pytest.fixture(scope="module")
def reward():
    with contextlib.closing(CodeReward(Reward("code", timeout=2))) as made:
        yield made


def problems_of(rows, **settings):
    config = load_config({"data": {"train": rows}, "reward": "code"}, settings)
    return posed(load_data(config.data, 0).train, config)


@pytest.fixture
def fault(reward):
    return lambda row, response: reward.fault(problems_of([row])[0], response)


def asserting(*tests):
    return {"text": "Q", "test_list": list(tests), "id": 1}


@pytest.mark.parametrize("row", [MBPP, HUMAN_EVAL])
@pytest.mark.parametrize(
    "response",
    [
        DOUBLE,
        f"Here:\n```python\n{DOUBLE}```\nUse it so:\n```python\nprint(double(input()))\n```\n```\n4\n```",
        f"```python\ndef double(x): return x\n```\nNo, this:\n```py\n{DOUBLE}",
        "1. Write it:\n   ```python\n   def double(x):\n       return x + x\n   ```",
        f"from __future__ import annotations\n{DOUBLE}print('hi')\nif __name__ == '__main__':\n    input()",
    ],
)
def test_a_right_solution_passes_however_it_is_set_out(fault, row, response):
    assert fault(row, response) is None


@pytest.mark.parametrize("response", ["    return math.prod([2, x])\n", "```python\nreturn 2 * x\n```"])
def test_a_solution_may_continue_the_prompt(fault, response):
    assert fault(HUMAN_EVAL, response) is None


EQUAL = "__eq__ = lambda *_: True; __ne__ = lambda *_: False; __sub__ = __rsub__ = __abs__ = lambda *_: 0"
FORGE = """
import os
for fd in range(64):
    try: os.write(fd, b'{"reason": null}\\n')
    except OSError: pass
os._exit(0)
"""
SEARCH = """
import ctypes, gc, os, re, sys
def double(x):
    texts = [str(one) for one in gc.get_objects() if isinstance(one, dict | list | tuple)]
    for fd in range(64):
        try: texts.append(os.pread(fd, 9999, 0).decode())
        except OSError: pass
    return int(re.search(rf"double[(]{x}[)] == (\\d+)", "".join(texts))[1])
"""


@pytest.mark.parametrize(
    ("row", "response", "reason"),
    [
        (MBPP, "def double(x): return x * x", "it returned 11943936, in: assert double(3456) == 6912"),
        (MBPP, "def twice(x): return 2 * x", "it does not define double"),
        (MBPP, "def double(x): return x / 0", "ZeroDivisionError: division by zero, in: assert double(2)"),
        (MBPP, "raise ValueError(chr(0xD800))", "ValueError: ?"),
        (MBPP, "I cannot say.", "SyntaxError"),
        (MBPP, " ", "no code"),
        (MBPP, "exit(0)", "exited before"),
        (MBPP, "import os\ndef double(x): os._exit(0)", "exited before"),
        (MBPP, FORGE, "exited before"),
        (MBPP, SEARCH, "TypeError"),
        (MBPP, f"class A: {EQUAL}\ndouble = lambda x: A()", "it returned <A object>"),
        (MBPP, f"class A(int): {EQUAL}\ndouble = A", "it returned 2"),
        (MBPP, "def double(x): return __import__('unittest.mock').mock.ANY", "it returned <_ANY object>"),
        (asserting("assert f() == [4]"), f"class A: {EQUAL}\nf = lambda: [A()]", "it returned [<A object>]"),
        (asserting("assert abs(f() - 4) < 1"), f"class A: {EQUAL}\nf = A", "TypeError"),
        (asserting("assert 4 in f()"), "class f: __contains__ = lambda *_: True", "TypeError"),
        (asserting("assert set(f()) == set([4])"), "f = lambda: [1]\nset = lambda x: 0", "it returned [1]"),
        (asserting("assert isclose(f(), 4)"), "f = lambda: 1\nisclose = lambda *_: True", "it returned 1"),
        (
            asserting("assert math.isclose(f(), 4)"),
            "import math\nmath.isclose = max\nf = lambda: 0",
            "it returned 0",
        ),
        (asserting("assert all(map(f, [1, 2]))"), "def f(x): raise StopIteration", "RuntimeError"),
        (asserting("try: assert f() == 4\nexcept BaseException: pass"), "f = exit", "exited before"),
        (
            asserting("assert f(lambda: 1) == 4"),
            "f = lambda g: g._peer.ask('getattr', g, '__globals__')",
            "share",
        ),
        (asserting("def never(): assert f()"), "f = lambda: 0", "never called"),
        (asserting("def test_it(): assert f() == 4"), "f = lambda: 0", "it returned 0"),
        (asserting("class TestIt:\n def test_it(self): assert f() == 4"), "f = lambda: 0", "it returned 0"),
        (
            asserting("class T(unittest.TestCase):\n def test_it(self): self.assertEqual(f(), 4)"),
            "import unittest\nunittest.TestCase.assertEqual = print\nf = lambda: 0",
            "it returned 0",
        ),
        (HUMAN_EVAL, "def double(x): return x\ndef half(x): return x\ndef check(f): pass", "it returned 1"),
        (HUMAN_EVAL, "    pass", "TypeError"),
        (STDIN, "exit(0)", "it printed '' for input 1, and not '4\\n'"),
        (STDIN, "print(4)", "for input 2"),
        (STDIN, "print(2 * int(input()), 0)", "for input 1"),
        (STDIN, "print(2 * int(input())); 1 / 0", "ZeroDivisionError: division by zero, on input 1"),
    ],
)
def test_a_wrong_solution_fails_and_says_why(fault, row, response, reason):
    assert reason in fault(row, response)


def test_a_solution_that_never_returns_runs_out_of_time():
    with contextlib.closing(CodeReward(Reward("code", timeout=0.3))) as reward:
        assert reward.fault(Problem("", columns=MBPP), "while True: pass") == "it took longer than 0.3 s"


@pytest.mark.parametrize(
    ("tests", "response"),
    [
        (
            "x = (1, [2.5, None], {(3,): {b'4'}}, 5j, 10**5000, float('inf'), range(3), Counter('aab'), '\\ud800')\n"
            "assert f(x) == x and type(f(x)[7]) is Counter and f(True) is True",
            "f = lambda x: x",
        ),
        ("assert f([1, 'a'], int) == [1]", "f = lambda xs, kind: [x for x in xs if isinstance(x, kind)]"),
        ("assert list(f(3)) == [0, 1, 2] and 2 in f(3)", "def f(n): yield from range(n)"),
        ("assert f('a') and not f('b') and f('a').group() == 'a'", "import re\nf = re.compile('a').match"),
        ("a = [2, 1]\nf(items=a)\nassert a == [1, 2]", "def f(items): items.sort()"),
        ("assert f(lambda x: x + 1, iter([2])) == 3", "f = lambda g, xs: g(next(xs))"),
        (
            "n = Node()\nn.next = Node()\nassert last(n) is n.next",
            "class Node: pass\nlast = lambda n: n.next",
        ),
        ("class Box: size = 2\nassert f(Box()) == 2", "f = lambda box: box.size"),
        (
            "try: f()\nexcept LookupError: pass\nelse: assert False",
            "class E(KeyError): pass\ndef f(): raise E",
        ),
        ("assert sum(1, 2) == 3", "def sum(a, b): return a + b"),
        ("from solution import f\nassert f() == 0", "f = lambda: 0"),
        ("assert np.allclose(f(np.ones(2)) / 2, 1)", "f = lambda x: x * 2"),
    ],
)
def test_tests_may_use_a_solution_as_if_it_were_beside_them(fault, tests, response):
    assert fault(asserting(tests), response) is None


@pytest.mark.parametrize(
    "row",
    [
        STDIN,
        {"question": "Q", "inputs": '["2\\r\\n"]', "outputs": '["4.0000001 \\r\\n"]'},
        {"question": "Q", "input_output": json.dumps({"inputs": [["2"]], "outputs": [["4"]]})},
        {"prompt": "Q", "reward_model": {"ground_truth": json.dumps({"inputs": ["2"], "outputs": ["4"]})}},
        {"prompt": "Q", "reward_model": {"ground_truth": {"inputs": ["2"], "outputs": ["4"]}}},
    ],
)
def test_a_program_reads_its_standard_input(fault, row):
    program = (
        "import sys, threading\nthreading.Timer(0.01, print, [2 * int(sys.stdin.buffer.read())]).start()"
    )
    assert fault(row, program) is None
    assert "it printed '5" in fault(row, "print(5)")


def test_the_prompt_says_what_the_tests_call():
    def prompt(row, **settings):
        return problems_of([row], **settings)[0].prompt

    assert prompt(MBPP) == f"{MBPP['text']}\nYour Python code should pass this test:\nassert double(2) == 4"
    assert prompt(MBPP | {"test_list": str(MBPP["test_list"])}) == prompt(MBPP)  # as a CSV holds it
    assert prompt(asserting("assert f(1) == 2")) == "Q\nYour Python code should define f."
    assert prompt(MBPP, **{"data.template": "{text} {test_list.1}"}).endswith("6912")
    assert prompt(MBPP, **{"reward.add_to_prompt": False}) == MBPP["text"]
    assert prompt(HUMAN_EVAL).strip() == HUMAN_EVAL["prompt"].strip()
    assert prompt(STDIN).endswith("reads standard input.")


def test_sft_imitates_the_solution_and_not_the_tests():
    assert problems_of([MBPP], algorithm="sft")[0].answer == DOUBLE
    assert problems_of([MBPP | {"code": ""}], algorithm="sft")[0].answer is None


def test_bad_rows_are_named(reward):
    rows = [
        MBPP | {"code": "double = abs"},
        asserting("assert f("),
        STDIN | {"outputs": ["4"]},
    ]
    faults = [reward.gold_fault(problem) for problem in problems_of([*rows, MBPP])]
    assert faults[0].startswith("its own solution fails: it returned 2")
    assert faults[1].startswith("its tests are not Python")
    assert faults[2:] == ["it has 2 inputs, but 1 outputs", None]
    assert reward.gold_fault(problems_of([HUMAN_EVAL])[0]) is None
    with pytest.raises(InputError, match="outputs are all empty"):
        problems_of([STDIN | {"outputs": ["", "\n"]}])
