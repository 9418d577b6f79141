"""`sft` finds the turns to learn in each shape of row, our own rollouts among them."""

import json

import pytest
import tiny
from agents_support import END, add, play
from chat_support import assistant, result, user

from offbeat.chat.messages import tool_call
from offbeat.config import load_config
from offbeat.formats.lines import rollout_lines
from offbeat.inputs.reading import open_inputs
from offbeat.methods.sft import Supervised

CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'
CALLING = assistant("", tool_call("add", {"a": 1, "b": 2}))
SYSTEM = {"role": "system", "content": "Be brief."}


def learned(rows):
    """Gives each row's first sequence."""
    with open_inputs(load_config({"model": tiny.SMOL, "algorithm": "sft", "data.train": rows})) as inputs:
        return inputs.renderer, [group.trajectories[0].first for group in Supervised(inputs).groups]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [user("Q"), assistant("A"), user("R"), assistant("B")]}, ["A", "B"]),
        ({"messages": [assistant("Hi"), user("Q"), assistant("A")]}, ["A"]),
        ({"messages": [user("Q"), CALLING, result("3")]}, [CALL]),
        ({"messages": [user("Q"), assistant("A"), user("R")], "answer": "B"}, ["B"]),
        (
            {"prompt": "Q", "messages": [SYSTEM, user("Q"), assistant("A"), user("R"), assistant("B")]},
            ["A", "B"],
        ),
        ({"prompt": "Q", "completion": json.dumps([CALLING, result("3"), assistant("3")])}, [CALL, "3"]),
    ],
)
def test_the_turns_that_are_learned(row, expected):
    renderer, [segment] = learned([row])
    own = [token for token, is_own in zip(segment.token_ids, segment.mask, strict=True) if is_own]
    assert renderer.decode(own, True) == "".join(text + END for text in expected)
    assert ("Be brief." in renderer.decode(segment.prompt_ids)) == (SYSTEM in row.get("messages", ()))


def test_our_own_rollouts_are_learned_as_they_were_played():
    batch, _ = play([f"<think>\nHm.\n</think>\n\n{CALL}{END}", "3" + END], tools=[add])
    [line] = json.loads(json.dumps(list(rollout_lines(batch))))
    _, [segment] = learned([line])
    assert (segment.prompt_ids, segment.token_ids) == (line["prompt_ids"], line["token_ids"])
    assert list(map(int, segment.mask)) == line["loss_mask"]
