"""Columns are detected, golds are bare, and eval problems stay out of train."""

import json
import re

import pytest

from offbeat.config import Data
from offbeat.data import answer_text, gold_answer, load_data, load_problems
from offbeat.errors import InputError

ASK = [{"role": "user", "content": "Q?"}]
CALL = '<think> #### 1 </think>\n<tool_call>\n{"name": "f", "parameters": {}}\n</tool_call>'


def one(row, **settings):
    return load_problems([row], Data(**settings), "train")[0]


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        (27.0, "27"),
        (100.0, "100"),
        (1e-7, "0.0000001"),
        (0, "0"),
        ("007", "007"),
        (["2", 3.0], "2, 3"),
        (True, "true"),
    ],
)
def test_answer_text(cell, text):
    assert answer_text(cell) == text


@pytest.mark.parametrize(
    ("cell", "gold"),
    [
        ("6 * 180 = 1080\n#### 1,080", "1080"),
        (r"Not \boxed{1} but $\boxed{\left\{\frac{1}{2}\right.}$.", r"\left\{\frac{1}{2}\right."),
        (r"so $\boxed 5$.", "5"),
        ("#### Steps\nAdd.\nSo \\boxed{3}", "3"),
        ("9 (apples)", "9"),
        ("14  ( sq. ft.)", "14"),
        ("2 (x + 1)", "2 (x + 1)"),
        ("27.0", "27"),
        ("3.10", "3.10"),
        ("2.70E+01", "27"),
        ("−２７", "-27"),
        ("025", "025"),
        ("1,2,300", "1,2,300"),
        (["$2 n$", "3"], "2 n, 3"),
        ("$69$,$84$", "$69$,$84$"),
        (CALL, CALL),
        *((blank, None) for blank in (r"\boxed{}", " ", None, float("nan"), [], "#N/A")),
    ],
)
def test_gold_is_the_bare_final_answer(cell, gold):
    assert gold_answer(cell) == gold


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"problem": "Q?", "question": "Q?", "solution": r"\boxed{8}", "answer": 7.0}, "Q?"),
        ({"problem": "Q?", "solution": r"It is $\boxed{7}$ cm."}, "Q?"),
        ({"question": "Q?", "context": None, "solution": ["Long."], "final_answer": ["$7$"]}, "Q?"),
        ({"Body": "Ann has 7", "Question": "How many?", "Answer": 7.0}, "Ann has 7. How many?"),
        ({"body": "If Ann has 7,", "question": "how many?", "answer": "7 (pens)"}, "If Ann has 7, how many?"),
        ({"input": "Q?", "target": 7}, "Q?"),
        ({"instruction": "Add.", "input": "3, 4", "output": "7"}, "Add.\n\n3, 4"),
        ({"prompt": ASK, "reward_model": {"ground_truth": "7", "style": "rule"}}, ASK),
        ({"prompt": ASK, "reward_model": {"ground_truth": {"question": "Q?", "target": "7"}}}, ASK),
        ({"prompt": json.dumps(ASK), "Final Answer": "7"}, ASK),
        ({"messages": [*ASK, {"role": "assistant", "content": r"\boxed{7}"}]}, ASK),
        ({"conversations": [{"from": "human", "value": "Q?"}, {"from": "gpt", "value": "#### 7"}]}, ASK),
        ({"prompt": [{"role": "user", "content": [{"type": "text", "text": "Q?"}]}], "label": 7}, ASK),
        ({"system": "S", "question": "Q?", "answer": 7}, [{"role": "system", "content": "S"}, *ASK]),
    ],
)
def test_layouts_load_with_no_key_named(row, prompt):
    problem = one(row)
    assert (problem.prompt, problem.answer, problem.columns) == (prompt, "7", row)


def test_row_without_a_gold_does_not_borrow_another_column():
    rows = [
        {"question": "a", "answer": 1},
        {"question": "b", "label": "hard"},
        {"Question": "c", "Answer": 0},
    ]
    assert [problem.answer for problem in load_problems(rows, Data(), "train")] == ["1", None, "0"]
    assert one({"question": "a", "category": "algebra"}).answer is None


def test_toolrl_instruction_is_the_system_message():
    problem = one({"instruction": "Use <tool_call>.", "input": "Q?", "output": CALL})
    assert (problem.prompt, problem.answer) == (
        [{"role": "system", "content": "Use <tool_call>."}, *ASK],
        CALL,
    )


def test_bfcl_gold_is_joined_by_id(tmp_path):
    tools, gold = [{"name": "f", "parameters": {}}], [{"f": {"x": [1, ""]}}]
    questions = [{"id": name, "question": [ASK], "function": tools} for name in "abc"]
    golds = [{"id": "b", "ground_truth": []}, {"id": "a", "ground_truth": gold}]
    (tmp_path / "possible_answer").mkdir()
    (tmp_path / "calls.json").write_text("\n".join(map(json.dumps, questions)))
    (tmp_path / "possible_answer/calls.json").write_text("\n".join(map(json.dumps, golds)))
    problems = load_problems(str(tmp_path), Data(), "train")
    assert [problem.answer for problem in problems] == [json.dumps(gold), "[]", None]
    assert (problems[0].prompt, problems[0].tools) == (ASK, tools)


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"subject": "a", "note": "b"}, {}, "columns are subject, note. Name one with data.prompt_key"),
        ({"problem": "a", "question": "b"}, {}, "data.prompt_key=problem or data.prompt_key=question"),
        ({"question": "a", "answer": 1, "target": 2}, {}, "data.answer_key=answer or data.answer_key=target"),
        ({"question": "a", "answer": 1}, {"answer_key": "anser"}, "Did you mean answer"),
        ({"prompt": [ASK, ASK]}, {}, "row 1 has 2 turns"),
        ({"prompt": [{"role": "user", "content": [{"type": "audio"}]}]}, {}, "not text"),
        ({"body": "a"}, {"template": "{bdy}"}, "Did you mean body"),
        ({"body": "a"}, {"template": "{body.__class__}"}, "no such column"),
        ({"body": "a"}, {"template": "{{body}}"}, "names no column"),
    ],
)
def test_doubt_is_an_error_with_the_fix(row, settings, message):
    with pytest.raises(InputError, match=message):
        one(row, **settings)


def test_named_keys_go_inside_cells_and_spare_eval_sets_that_lack_them(caplog):
    rows = [{"Ask": "Q?", "question": "no", "meta": {"golds": [5, 6]}}]
    data = Data(train=rows, eval="arithmetic", prompt_key="ask", answer_key="meta.golds.1")
    dataset = load_data(data, 0)
    assert (dataset.train[0].prompt, dataset.train[0].answer) == ("Q?", "6")
    assert len(dataset.eval["arithmetic"]) == 200
    assert "arithmetic has no column ask" in caplog.text


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        (
            r"{question} Write \boxed{answer}, \boxed{} or \frac{a}{b}.",
            r"{n}? Write \boxed{answer}, \boxed{} or \frac{a}{b}.",
        ),
        (r"{N} e^{n} \boxed{{}} {{n}}", r"2 e^{n} \boxed{} {n}"),
        ('{n} {"a": {"b": 1}}', '2 {"a": {"b": 1}}'),
        (r"a \neq b\n{prompt}\nAnswer:", "a \\neq b\n{n}?\nAnswer:"),
    ],
)
def test_template_fills_columns_and_leaves_other_braces(template, prompt):
    assert one({"question": "{n}?", "n": 2.0, "answer": "7"}, template=template).prompt == prompt


def test_template_wraps_the_last_user_message():
    assert one({"prompt": ASK}, template="{prompt} Be brief.").prompt == [
        {"role": "user", "content": "Q? Be brief."}
    ]


@pytest.mark.parametrize("label", ["Category", "Team"])
def test_csv_of_texts_and_categories_with_a_holdout(tmp_path, label):
    lines = [f"{n},Ticket {n % 250},Please help,{['billing', 'bug'][n % 2]}" for n in range(300)]
    (tmp_path / "tickets.csv").write_text("\n".join([f"ID,Subject,Body,{label}", *lines]))
    data = Data(train=tmp_path / "tickets.csv", template="Pick a category. {subject} {body}", holdout=0.2)
    dataset = load_data(data, seed=0)
    held = dataset.eval["holdout"]
    assert 40 < len(held) < 80 and len(held) + len(dataset.train) == 300
    assert {problem.answer for problem in held} == {"billing", "bug"}
    assert re.fullmatch(r"Pick a category\. Ticket \d+ Please help", held[0].prompt)
    assert not {problem.prompt for problem in held} & {problem.prompt for problem in dataset.train}
    assert load_data(data, seed=1) == dataset


def test_holdout_leaves_something_on_both_sides():
    for share in (0.01, 0.99):
        dataset = load_data(Data(train=[{"prompt": "a"}, {"prompt": "b"}], holdout=share), 0)
        assert (len(dataset.train), len(dataset.eval["holdout"])) == (1, 1)
    with pytest.raises(InputError, match="two different prompts"):
        load_data(Data(train=[{"prompt": "a b"}, {"prompt": "a  b"}], holdout=0.5), 0)


def test_fingerprint_follows_content_and_order():
    a, b = {"prompt": "a", "answer": 1}, {"prompt": "b", "answer": 2}
    variants = [[a, b], [b, a], [a, b | {"answer": 3}], [a, b | {"level": 1}]]
    sets = [*(Data(train=rows) for rows in variants), Data(train=[a], eval=[b])]
    assert len({load_data(data, 0).fingerprint for data in sets}) == len(sets)
