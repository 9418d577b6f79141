import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from offbeat.config.rewards import Reward
from offbeat.records import Problem, Trajectory
from offbeat.rewards import Scorer
from offbeat.rewards.maths.pool import WorkerPool

ENDLESS = r"\boxed{\frac{999999^{999999} + 1}{999997^{999999} + 1}}"  # millions of digits to reduce

# No `__main__` guard. It prints the worker's process group, then keeps it busy.
SCRIPT = f"""
import sys
from offbeat.config.rewards import Reward
from offbeat.records import Trajectory, Problem
from offbeat.rewards import Scorer

scorer = Scorer([Reward()])
[score], _ = scorer.score([Trajectory(Problem("?", "2"), r"\\boxed{{\\sqrt{{4}}}}")])
heavy = [name for name in ("sympy", "math_verify", "torch") if name in sys.modules]
print(score.reward, len(heavy), scorer._reward_fns[0]._pool._idle[0]._process.pid, flush=True)
while True:
    scorer.score([Trajectory(Problem("?", "2"), {ENDLESS!r})])
"""


def score(scorer, response, gold="2"):
    return scorer.score([Trajectory(Problem("?", gold, origin="train.jsonl line 7"), response)])[0][0]


def living_members(group):
    table = subprocess.run(["ps", "-A", "-o", "pgid=,stat="], capture_output=True, text=True, check=True)
    rows = [line.split() for line in table.stdout.splitlines()]
    return [state for pgid, state in rows if int(pgid) == group and not state.startswith("Z")]


def test_the_limit_works_from_a_thread_and_the_next_answer_is_graded(math_scorer):
    with ThreadPoolExecutor(1) as thread:
        late = thread.submit(score, math_scorer, ENDLESS).result()
        right = thread.submit(score, math_scorer, r"\boxed{\sqrt{4}}").result()
    assert (late.reward, late.error) == (0, "math: grading took over 1.5 s")
    assert (right.reward, right.error) == (1, None)


@pytest.mark.parametrize(
    ("answer", "note"),
    [
        ("9^{9^{9^9}}", "too large"),
        ("(10^{9})!", "too large"),
        ("{" * 10_000 + "2" + "}" * 10_000, "characters"),
        ("(" * 100 + "2" + ")" * 100, "nests"),
    ],
    ids=["tower", "factorial", "braces", "brackets"],
)
def test_monstrous_answers_are_wrong_with_a_note(math_scorer, answer, note):
    result = score(math_scorer, rf"\boxed{{{answer}}}")
    assert result.reward == 0
    assert note in result.error


@pytest.mark.parametrize(
    "piece", ["1", "1 ", "$", r"\boxed{", "answer is ", "#### 1\n", "\\(", "a ", "*", "1,"]
)
def test_a_response_stuck_in_a_loop_is_wrong(math_scorer, piece):
    assert score(math_scorer, piece * 20_000).reward == 0


def test_answers_are_never_run(math_scorer, tmp_path):
    code = f"open('{tmp_path / 'ran'}', 'w')"
    for answer in code, rf"\text{{{code}}}", rf"\frac{{{code}}}{{2}}", rf"\variable{{{code}}}":
        assert score(math_scorer, rf"\boxed{{{answer}}}", "x + 1").reward == 0
    assert not (tmp_path / "ran").exists()


def test_a_worker_that_was_killed_is_replaced(math_scorer):
    score(math_scorer, r"\boxed{\sqrt{4}}")
    os.killpg(math_scorer._reward_fns[0]._pool._idle[-1]._process.pid, signal.SIGKILL)
    assert score(math_scorer, r"\boxed{\sqrt{4}}").reward == 1


def test_a_scorer_that_is_closed_stops_its_workers(monkeypatch):
    monkeypatch.setattr(
        "offbeat.rewards.maths.reward.WorkerPool", WorkerPool
    )  # and not the one that tests share
    with Scorer([Reward(fn="math")]) as scorer:
        score(scorer, r"\boxed{\sqrt{4}}")
        assert living_members(group := scorer._reward_fns[0]._pool._idle[0]._process.pid)
    assert not living_members(group)


def test_a_plain_script_stays_light_and_leaves_no_process_when_killed(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE) as script:
        try:
            reward, heavy_imports, group = map(float, script.stdout.readline().split())
            assert (reward, heavy_imports) == (1, 0)
            assert living_members(group)
        finally:
            script.kill()
    give_up = time.monotonic() + 60
    while living_members(group) and time.monotonic() < give_up:
        time.sleep(0.1)
    assert not living_members(group)


def test_the_worker_lets_no_code_reach_sympys_eval(monkeypatch):
    import sympy
    from sympy.parsing import sympy_parser

    from offbeat.rewards.maths.latex import forbid_eval

    monkeypatch.setattr(sympy_parser, "stringify_expr", sympy_parser.stringify_expr)  # restored afterwards
    forbid_eval()
    assert sympy.sympify("1/2") + sympy.sympify("yotta") == sympy.S.Half + sympy.Symbol("yotta")
    with pytest.raises(sympy.SympifyError):
        sympy.sympify("len([1])")
