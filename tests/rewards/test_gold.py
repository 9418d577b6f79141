import pytest

from offbeat.config.rewards import Reward
from offbeat.records import Problem
from offbeat.rewards import states_answer, unsuitable_gold

CALL = '[{"name": "f", "arguments": {}}]'


@pytest.mark.parametrize(
    ("fn", "gold", "reason"),
    [
        ("math", "42", None),
        ("math", r"\begin{pmatrix} \frac{1}{2} \\ \sqrt{3} \end{pmatrix}", None),
        ("math", r"\text{Evelyn}", None),
        ("math", "billing", "reward=exact"),
        ("math", "She sells all sixteen eggs for 32 dollars.", "prose"),
        ("math", CALL, "reward=tool_call"),
        ("math", None, "no gold"),
        ("exact", "billing", None),
        ("exact", "word " * 30, "too long"),
        ("tool_call", CALL, None),
        ("tool_call", "<response> Which city? </response>", None),
        ("tool_call", "42", "not tool calls"),
        ("mine.py:f", None, None),
    ],
)
def test_unsuitable_gold(fn, gold, reason):
    found = unsuitable_gold(Reward(fn=fn), Problem("?", gold))
    assert found is None if reason is None else reason in found


@pytest.mark.parametrize(
    ("text", "gold", "stated"),
    [
        ("The total is 42.", "42", True),
        ("I should have got $1,250 here", "1250", True),
        ("so 50 - 8=42", "42", True),
        ("it falls to -3", "-3", True),
        ("it falls to -3", "3", False),
        ("5 - 3", "-3", False),
        ("142, 420, 4.42, 42.5 and 42,000", "42", False),
        ("1. Check the sign.\n2. Step 1 was wrong.", "1", False),
        ("Expand x^2 and a_2 first", "2", False),
        ("half, or 0.5", r"\frac{1}{2}", True),
        (r"we get $2 \sqrt 3$", r"2\sqrt{3}", True),
        (r"we get $12\sqrt{3}$", r"2\sqrt{3}", False),
        ("the roots are 5 and 2", "2, 5", True),
        ("one root is 5", "2, 5", False),
        ("It is a Billing matter", "billing", True),
        ("take a breath", "A", False),
    ],
)
def test_states_answer(text, gold, stated):
    assert states_answer(text, gold) is stated
