"""Messages and tools read the same however a file spells them."""

import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from chat_support import assistant, result, schema, user

from offbeat.chat.messages import tool_call
from offbeat.config import load_config
from offbeat.data import load_data
from offbeat.data.messages import as_prompt
from offbeat.errors import InputError
from offbeat.rewards.tools.matching import tool_call_reward

FUNCTION = {"name": "f", "arguments": {"a": 1}}
AS_TEXT = FUNCTION | {"arguments": '{"a": 1}'}
CALL = tool_call("f", {"a": 1})


def sharegpt(*turns):
    return [{"from": who, "value": text} for who, text in turns]


@pytest.mark.parametrize(
    "cell",
    [
        [
            user("Q"),
            {"role": "assistant", "content": None, "tool_calls": [{"function": AS_TEXT}]},
            result("R"),
        ],
        [user("Q"), {"role": "assistant", "tool_calls": json.dumps([FUNCTION])}, result("R", name=None)],
        [user("Q"), {"role": "assistant", "function_call": AS_TEXT}, {"role": "function", "content": "R"}],
        sharegpt(("human", "Q"), ("function_call", json.dumps(FUNCTION)), ("observation", "R")),
        json.dumps(sharegpt(("human", "Q"), ("function_call", json.dumps([AS_TEXT])), ("observation", "R"))),
    ],
)
def test_every_spelling_of_a_call_and_its_result(cell):
    assert as_prompt(cell, "row") == [user("Q"), assistant("", CALL), result("R")]


def test_calls_in_messages_of_their_own_join_their_turn():
    call = {"role": "tool_call", "content": json.dumps(FUNCTION)}
    assert as_prompt([assistant("Wait."), call, call], "row") == [assistant("Wait.", CALL, CALL)]
    thoughtful = sharegpt(("function_call", f"<think>Hm.</think>{json.dumps(FUNCTION)}"))
    assert as_prompt(thoughtful, "row") == [assistant("", CALL, reasoning_content="Hm.")]


def test_a_result_that_is_an_object_is_its_json():
    assert as_prompt([result({"é": 1}), result([1, 2])], "row") == [result('{"é": 1}'), result("[1, 2]")]


def test_a_developer_is_the_system_and_a_turn_keeps_its_weight():
    given = [{"role": "system", "content": "A"}, {"role": "developer", "content": "B"}]
    assert as_prompt(given[1:], "row") == [{"role": "system", "content": "B"}]
    assert as_prompt(given, "row") == [{"role": "system", "content": "A\n\nB"}]
    assert as_prompt([{"from": "gpt", "value": "A", "weight": 0}], "row") == [assistant("A", weight=0)]


@pytest.mark.parametrize(
    "message",
    [
        assistant("", {"function": FUNCTION | {"arguments": "{a"}}),
        {"from": "function_call", "value": "f, please"},
    ],
)
def test_a_call_that_cannot_be_read_names_its_row(message):
    with pytest.raises(InputError, match="line 4 has a"):
        as_prompt([user("Q"), message], "line 4")


@pytest.mark.parametrize("kind", ["parquet", "dataset", "exported"])
def test_arrows_padding_is_neither_shown_nor_marked(kind, tmp_path):
    tools = [schema("weather", city="string"), schema("stock", ticker="string")]
    calls = [tool_call("weather", {"city": "Oslo"}), tool_call("stock", {"ticker": "ACME"})]
    rows = [
        {"tools": [one], "messages": [user("Q"), assistant("", call)]}
        for one, call in zip(tools, calls, strict=True)
    ]
    table = pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    sources = {
        "parquet": str(tmp_path / "rows.parquet"),
        "dataset": datasets.Dataset(table),
        "exported": table.to_pylist(),
    }
    problems = load_data(load_config({"data.train": sources[kind]}).data, 0).train
    assert [problem.tools for problem in problems] == [[one] for one in tools]
    for problem, call in zip(problems, calls, strict=True):
        assert (
            tool_call_reward(f"<tool_call>{json.dumps(call)}</tool_call>", problem.answer, problem.tools) == 1
        )
        assert ("null" in problem.answer) == (kind == "exported")


def test_a_padded_gold_in_bfcls_form():
    gold = json.dumps([{"f": {"a": [1], "b": None}, "g": None}])
    assert tool_call_reward(json.dumps(FUNCTION), gold) == 1
