import asyncio
import functools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from trajectories import said

from offbeat.config.data import Data
from offbeat.config.rewards import Reward
from offbeat.data import load_problems
from offbeat.errors import InputError, RunError
from offbeat.records import Problem, Trajectory
from offbeat.rewards import Scorer

PROBLEMS = [Problem(f"Q{n}", str(n), {"level": n}, f"train.jsonl line {n}") for n in (1, 2)]
ATTEMPTS = [
    said(PROBLEMS[0], "1", [5]),
    said(PROBLEMS[0], "bad", [6]),
    said(PROBLEMS[1], "2", [7]),
    said(PROBLEMS[1], "3", [8]),
]


def run(*functions, attempts=ATTEMPTS, timeout=30.0):
    with Scorer([Reward(fn=function, timeout=timeout) for function in functions]) as scorer:
        return scorer.score(attempts)[0]


def rewards(scores):
    return [score.reward for score in scores]


def test_a_weighted_list_adds_up_and_the_first_reward_decides_what_is_right():
    def tidy(completions):
        return [None if text == "3" else 1 for text in completions]

    with Scorer([Reward(fn="math"), Reward(fn=tidy, weight=0.25), Reward(fn="math", weight=0)]) as scorer:
        scores, _ = scorer.score(ATTEMPTS)
        assert (scorer.names, scorer.needs_gold(Problem(""))) == (["math", "tidy", "math-2"], True)
    assert rewards(scores) == [1.25, 0.25, 1.25, 0]
    assert [score.correct for score in scores] == [True, False, True, False]
    assert scores[3].parts == {"math": 0, "tidy": None, "math-2": 0}


@pytest.mark.parametrize("name", ["math", "exact", "tool_call"])
def test_without_a_gold_there_is_no_reward(name):
    [score] = run(name, attempts=[Trajectory(Problem("?"), "1")])
    assert (score.reward, score.error) == (None, None)


@pytest.mark.parametrize("as_chat", [False, True])
@pytest.mark.parametrize(
    ("question", "gold", "response", "reward"),
    [
        ("What is $41^2 - 39^2$?", "160", "41^2 - 39^2", 0),
        ("What is $41^2 - 39^2$?", "160", "41^2 - 39^2 = 160", 1),
        (r"Simplify $\sqrt{49}$.", "7", r"\boxed{\sqrt{49}}", 0),
        (r"Find $\dbinom{6}{2}$.", "15", r"The answer is $\binom{6}{2}$.", 0),
        ("Compute 2^10.", "1024", r"\boxed{x = 2^{10}}", 0),
        ("How many subsets has a set of 10?", "1024", r"\boxed{2^{10}}", 1),
        ("Which is larger, $2^{10}$ or $10^3$?", "2^{10}", r"\boxed{2^{10}}", 1),
        ("Which is larger, 7 or 9?", "9", r"\boxed{9 \text{ units}}", 1),
    ],
)
def test_math_pays_nothing_for_a_copy_of_the_question(question, gold, response, reward, as_chat):
    prompt = [{"role": "user", "content": question}] if as_chat else question
    assert rewards(run("math", attempts=[Trajectory(Problem(prompt, gold), response)])) == [reward]


def test_exact_ignores_case_outer_spaces_and_closing_punctuation():
    texts = [" billing.\n", "hm</think> BILLING!", "billing issue", "bill ing", ""]
    attempts = [Trajectory(Problem("?", "Billing"), text) for text in texts]
    assert rewards(run("exact", attempts=attempts)) == [1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("cell", "gold", "other"),
    [("1 (low)", "1", "1 (high)"), ("1,000", "1000", "1,001"), ("2.0", "2", "2.1"), ("$x$", "x", "$y$")],
)
def test_exact_takes_the_cell_as_written_as_well_as_its_gold(cell, gold, other):
    [problem] = load_problems([{"prompt": "?", "answer": cell}], Data(), "train")
    assert rewards(run("exact", attempts=[Trajectory(problem, text) for text in (cell, gold, other)])) == [
        1,
        1,
        0,
    ]


def test_a_trl_function_gets_its_keywords_and_can_log():
    seen = {}

    def reward(log_metric, log_extra, **keywords):
        seen.update(keywords)
        log_metric("size", 1)
        log_metric("size", 2)
        log_extra("note", list("abcd"))
        return np.arange(4)

    scorer = Scorer([Reward(fn=reward)], correct_at=2, total_steps=9)
    scores, metrics = scorer.score(ATTEMPTS, step=3)
    state = seen.pop("trainer_state")
    assert (state.global_step, state.max_steps, scorer.needs_gold(Problem(""))) == (3, 9, False)
    assert seen == {
        "prompts": ["Q1", "Q1", "Q2", "Q2"],
        "completions": ["1", "bad", "2", "3"],
        "completion_ids": [[5], [6], [7], [8]],
        "answer": ["1", "1", "2", "2"],
        "level": [1, 1, 2, 2],
    }
    assert metrics == {"size": 1.5}
    assert (scores[2].reward, scores[2].correct, scores[2].extra) == (2, True, {"note": "c"})


def test_chat_rows_give_messages_and_answer_is_the_raw_column():
    def reward(completions, answer):
        return [completions == [[{"role": "assistant", "content": "7"}]] and answer == ["so #### 7"]]

    problem = Problem([{"role": "user", "content": "?"}], "7", {"answer": "so #### 7"})
    assert rewards(run(reward, attempts=[Trajectory(problem, "7")])) == [1]


def test_a_verl_function_is_called_per_completion():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        return {"score": solution_str == ground_truth["target"], "seen": [data_source, extra_info]}

    row = {"data_source": "set", "reward_model": {"ground_truth": {"target": "7"}}, "extra_info": {"i": 0}}
    [score] = run(compute_score, attempts=[Trajectory(Problem("?", "7", row), "7")])
    assert (score.reward, score.extra) == (1, {"seen": ["set", {"i": 0}]})
    assert rewards(run(lambda solution_str, ground_truth: solution_str == ground_truth)) == [1, 0, 1, 0]


def test_an_async_function_works_inside_a_running_loop_and_keeps_its_own():
    loops = set()

    async def reward(completions, scale):
        loops.add(asyncio.get_running_loop())
        return [scale] * len(completions)

    async def notebook_cell():
        with Scorer([Reward(fn=functools.partial(reward, scale=2))]) as scorer:
            return scorer.names, [rewards(scorer.score(ATTEMPTS)[0]) for _ in range(2)]

    assert asyncio.run(notebook_cell()) == (["reward"], [[2] * 4] * 2)
    assert len(loops) == 1


def test_a_function_may_use_signals_as_math_verify_does():
    def reward(completions):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        return [1] * len(completions)

    assert rewards(run(reward)) == [1] * 4


def test_a_function_is_loaded_from_a_file(tmp_path):
    (tmp_path / "mine.py").write_text("def size(completions, **_):\n    return [len(c) for c in completions]")
    assert [score.parts["size"] for score in run(f"{tmp_path}/mine.py:size")] == [1, 3, 1, 1]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("python:mine", "reward= to offbeat.resume"),
        ("missing.py:f", "no file"),
        (lambda text, gold: 1, "neither `completions` nor `solution_str`"),
        (lambda completions, /: 1, "positional-only"),
        (lambda solution_str, level: 1, "needs level"),
    ],
)
def test_an_unusable_function_is_refused_at_once(function, message):
    with pytest.raises(InputError, match=message):
        Scorer([Reward(fn=function)])


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda completions: [int(text) > 0 for text in completions], "ValueError"),
        (lambda completions: [1 if text.isdigit() else float("nan") for text in completions], "nan"),
        (lambda completions: [1 if text.isdigit() else float("inf") for text in completions], "inf"),
        (lambda completions: [1 if text.isdigit() else "1" for text in completions], "not a finite number"),
        (lambda completions: [1 for text in completions if text.isdigit()], "0 rewards for 1"),
        (lambda solution_str: int(solution_str) > 0, "ValueError"),
        (lambda solution_str: solution_str.isdigit() or None, "None"),
        (lambda solution_str: solution_str.isdigit() or {"acc": 1}, "no `score`"),
    ],
)
def test_a_failure_is_reported_with_its_row_and_spares_the_others(function, cause, caplog):
    scores = run(function, "exact")
    assert rewards(scores) == [2, None, 2, 1]
    assert cause in scores[1].error
    [warning] = caplog.messages
    assert "train.jsonl line 1" in warning and cause in warning


@pytest.mark.parametrize("way", ["main thread", "other thread", "async"])
def test_a_hang_is_cut_short(way):
    release = threading.Event()

    def blocks(solution_str):
        return solution_str != "bad" or release.wait()

    async def waits(solution_str):
        return solution_str != "bad" or await asyncio.Event().wait()

    with ThreadPoolExecutor(1) as thread:
        call = functools.partial(run, waits if way == "async" else blocks, timeout=0.5)
        scores = thread.submit(call).result() if way == "other thread" else call()
    release.set()
    assert rewards(scores) == [1, None, 1, 1]
    assert "within 0.5 s" in scores[1].error


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda completions: 1 / 0, "ZeroDivisionError"),
        (lambda completions: [1.0], "1 rewards for 4"),
        (lambda completions: 1.0, "not a list"),
        (lambda completions, solution: [], "needs solution"),
        (lambda completions: [float("nan")] * len(completions), "nan"),
    ],
)
def test_a_function_that_always_fails_stops_the_run(function, cause):
    with pytest.raises(RunError, match=f"train.jsonl line 1.*{cause}"):
        run(function)


def test_a_function_that_always_hangs_is_not_tried_on_every_row():
    calls = []

    def reward(completions):
        calls.append(completions)
        threading.Event().wait()

    with pytest.raises(RunError, match="did not return"):
        run(reward, attempts=ATTEMPTS * 10, timeout=0.02)
    assert len(calls) <= 5


def test_one_bad_row_alone_in_its_batch_does_not_stop_a_working_run():
    scorer = Scorer([Reward(fn=lambda solution_str: int(solution_str))])
    scorer.score(ATTEMPTS[:1])
    assert rewards(scorer.score(ATTEMPTS[1:2])[0]) == [None]
    with pytest.raises(RunError):
        scorer.score(ATTEMPTS[1:2])


def test_warnings_thin_out(caplog):
    scorer = Scorer([Reward(fn=lambda solution_str: int(solution_str))])
    for _ in range(100):
        scorer.score(ATTEMPTS)
    assert len(caplog.messages) == 9  # the first five, then at 8, 16, 32 and 64
