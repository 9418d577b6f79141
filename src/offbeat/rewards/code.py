"""This module defines the `code` reward, which runs a response's Python against a row's tests.

The model's code never shares a process with a test, an expected value or the verdict.
"""

import json
import math
import re
import socket
import textwrap

from offbeat.records import Problem
from offbeat.rewards.code_tests import PYTHON, Assertions, Cases, completed, tests_of
from offbeat.rewards.sandboxed import BadGold, NoGold, SandboxedReward, brief, code_blocks

_DECIMAL = re.compile(r"[-+]?\d*\.\d+(?:[eE][-+]?\d+)?")


class CodeReward(SandboxedReward):
    """This reward is 1 for a response whose Python passes all of the row's tests."""

    name = "code"

    def fault(self, problem: Problem, response: str) -> str | None:
        if (tests := tests_of(problem)) is None:
            raise NoGold
        if not (blocks := code_blocks(response, PYTHON)):
            return "the response has no code"
        if isinstance(tests, Cases):
            reading = [block for block in blocks if re.search(r"\binput\b|stdin|open\(0", block)]
            return self._run_cases(textwrap.dedent((reading or blocks)[-1]), tests)
        return self._run_assertions(solution_in(blocks, tests), tests)

    def gold_fault(self, problem: Problem) -> str | None:
        try:
            tests = tests_of(problem)
            reason = tests and tests.reference and self.fault(problem, tests.reference)
        except BadGold as error:
            return str(error)
        return f"its own solution fails: {reason}" if reason else None

    def _run_assertions(self, sources: list[str], tests: Assertions) -> str | None:
        near, far = socket.socketpair()
        job = {"kind": "tests", "prelude": tests.prelude, "tests": tests.source, "wanted": tests.wanted}
        with (
            self.sandbox.start({"kind": "solution", "sources": sources}, peer=far) as solution,
            # The tests get longer, so that it is the solution that runs out of time while they wait for it.
            self.sandbox.start(job, peer=near, seconds=2 * self.sandbox.seconds) as checker,
        ):
            ending = checker.wait()
            if ending.failure or not ending.result:
                return f"the tests did not finish: {ending.failure or 'they exited'}"
            verdict = json.loads(ending.result)
            if verdict.get("lost"):
                return solution.wait().failure or "it exited before the tests were done"
            # An exception's text may hold half of a character, which no file could store.
            return verdict["reason"] and verdict["reason"].encode(errors="replace").decode()

    def _run_cases(self, code: str, tests: Cases) -> str | None:
        for number, (given, expected) in enumerate(zip(tests.inputs, tests.outputs, strict=True), 1):
            ending = self.sandbox.run({"kind": "script", "code": code}, given.replace("\r\n", "\n"))
            if ending.failure:
                return f"{ending.failure}, on input {number}"
            if not same_output(ending.stdout, expected):
                return f"it printed {brief(ending.stdout)} for input {number}, and not {brief(expected)}"
        return None


def solution_in(blocks: list[str], tests: Assertions) -> list[str]:
    """Picks the sources to run from a response's blocks, which often end with one that only shows a use.

    For each name that the tests want, that is the last block which defines it.
    """
    places = set()
    for name in tests.wanted:
        defining = re.compile(rf"^[ \t]*(?:(?:async +)?def +{name}\b|class +{name}\b|{name} *=(?!=))", re.M)
        places.update([at for at, block in enumerate(blocks) if defining.search(block)][-1:])
    if not places and tests.start:  # it goes on from where the prompt ends
        body = blocks[0] if blocks[0].lstrip("\n")[0].isspace() else textwrap.indent(blocks[0], "    ")
        return [f"{tests.start.rstrip()}\n{body}"]
    return [completed(tests.start) or "", *(textwrap.dedent(blocks[at]) for at in sorted(places) or [-1])]


def same_output(printed: str, expected: str) -> bool:
    """Compares lines word by word. Where a decimal is expected, a number within a millionth of it will do."""
    ours, theirs = ([line.split() for line in text.strip().splitlines()] for text in (printed, expected))
    return list(map(len, ours)) == list(map(len, theirs)) and all(
        word == gold or _is_close(word, gold)
        for word, gold in zip(printed.split(), expected.split(), strict=True)
    )


def _is_close(word: str, gold: str) -> bool:
    try:
        return bool(_DECIMAL.fullmatch(gold)) and math.isclose(
            float(word), float(gold), rel_tol=1e-6, abs_tol=1e-6
        )
    except ValueError:
        return False
