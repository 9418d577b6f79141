import json

import pytest
from tokenizers import Tokenizer, decoders, models
from trajectories import said
from transformers import PreTrainedTokenizerFast

from offbeat.config.rewards import Reward
from offbeat.errors import RunError
from offbeat.records import Problem, Trajectory
from offbeat.rewards import Scorer


def call(name, **arguments):
    return json.dumps({"name": name, "arguments": arguments})


def tagged(*calls):
    return "<tool_call>\n" + "\n".join(calls) + "\n</tool_call>"


def reward(response, gold):
    return Scorer([Reward(fn="tool_call")]).score([Trajectory(Problem("?", gold), response)])[0][0].reward


RIGHT = call("f", a=1, b="x")
QWEN3_5 = tagged("<function=f><parameter=a>1</parameter><parameter=b>x</parameter></function>")
MISTRAL = '[TOOL_CALLS]f[ARGS]{"a": 1, "b": "x"}'
OPENAI = {"type": "function", "function": {"name": "f", "arguments": '{"a": 1, "b": "x"}'}}


@pytest.mark.parametrize(
    "gold",
    [
        RIGHT,
        f"[{RIGHT}]",
        f"<think> hm </think>\n{tagged(RIGHT.replace('arguments', 'parameters'))}",
        json.dumps([OPENAI]),
        json.dumps({"tool_calls": [OPENAI]}),
        '[{"f": {"a": [1], "b": ["x"]}}]',
        QWEN3_5,
        MISTRAL,
    ],
)
@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (tagged(RIGHT), 1),
        (QWEN3_5, 1),
        (MISTRAL, 1),
        (f"<tool_call>[{RIGHT}]", 1),
        (f"Sure:\n```json\n{RIGHT}\n```", 1),
        ("[f(a=1.0, b='x')]", 1),
        (f"{tagged(call('g'))}</think>{tagged(RIGHT)}", 1),
        (tagged(call("f", a=1)), 0.75),
        (tagged(call("f", a=True, b="x")), 0.75),
        (tagged(call("f", a=1, b="x", c=0, d=0)), 0.75),
        (tagged(call("f")), 0.5),
        (tagged(RIGHT, RIGHT), 0.5),
        (tagged(RIGHT) + tagged("{broken"), 0.5),
        (tagged(call("g", a=1, b="x")), 0),
        ("I cannot.", 0),
    ],
)
def test_every_gold_format_scores_alike(response, gold, expected):
    assert reward(response, gold) == expected


def test_calls_are_paired_for_the_best_total_in_any_order():
    gold = tagged(call("f", a=1, b=1), call("f", a=1, b=2))
    assert reward(tagged(call("f", a=1, b=2), call("f", a=1, b=1)), gold) == 1
    assert reward(tagged(call("f", a=1, b=2), call("f", a=0, b=0)), gold) == 0.75


@pytest.mark.parametrize("gold", ["<think> hm </think><response> Which city? </response>", "[]"])
def test_where_no_call_is_expected_any_call_scores_nothing(gold):
    assert [reward(text, gold) for text in ("Which one?", tagged(RIGHT), tagged("{broken"))] == [1, 0, 0]


def test_bfcl_alternatives_optional_values_and_nested_dicts():
    gold = json.dumps([{"f": {"city": ["NY", "New York"], "unit": ["", "km"], "range": [{"min": [1, 2]}]}}])
    assert reward(call("f", city="new york", range={"min": 2}), gold) == 1
    assert reward(call("f", city="NY", unit="km", range={"min": 1}), gold) == 1
    assert reward(call("f", city="NY", range={"min": 3}), gold) == 0.75
    assert reward(call("f", city="NY", unit="mi", range={"min": 1}), gold) == pytest.approx(5 / 6)


def test_calls_are_parsed_and_never_run(tmp_path):
    assert reward(f"[f(a=open('{tmp_path / 'ran'}', 'w'))]", RIGHT) == 0
    assert not (tmp_path / "ran").exists()


def test_endless_nesting_scores_nothing():
    assert reward(tagged('{"name": "f", "arguments": ' + '{"a": ' * 10_000), RIGHT) == 0


def test_a_gold_that_is_no_call_is_an_error():
    with pytest.raises(RunError, match="not tool calls"):
        reward("No call.", "42")


def test_a_bare_value_is_typed_by_the_tools_or_else_by_the_gold():
    tools = [{"name": "f", "parameters": {"properties": {"a": {"type": "integer"}}}}]
    gold = call("f", a="1", b="x")
    attempts = [Trajectory(Problem("?", gold, tools=given), QWEN3_5) for given in (tools, None)]
    assert [score.reward for score in Scorer([Reward(fn="tool_call")]).score(attempts)[0]] == [0.75, 1]


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (MISTRAL, 1),
        ('<|tool_call>call:f{a:1,b:<|"|>x<|"|>}<tool_call|>', 1),
        (f"[THINK]{RIGHT}[/THINK]No.", 0),
        ("[f(a=1, b='x')]", 1),
    ],
)
def test_markers_that_are_special_tokens_are_read_from_the_ids(response, expected):
    letters = Tokenizer(models.BPE({chr(code): code for code in range(128)}, []))
    letters.decoder = decoders.Fuse()
    letters.add_special_tokens(
        ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "<|tool_call>", "<tool_call|>", '<|"|>', "<stop>"]
    )
    scorer = Scorer([Reward(fn="tool_call")])
    scorer.tokenizer = tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters)
    ids = tokenizer.encode(response + "<stop>")
    attempt = said(Problem("?", RIGHT), tokenizer.decode(ids, skip_special_tokens=True), ids)
    assert scorer.score([attempt])[0][0].reward == expected
