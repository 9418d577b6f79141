"""Every chat template in TRL's package, and two from the hub, against what the template itself gives."""

import importlib.util
import re
from pathlib import Path

import pytest
import transformers
from chat_support import assistant, byte_tokenizer, renderer_of, result, schema, user

from offbeat.chat.messages import result_of, tool_call
from offbeat.chat.turns import turns
from offbeat.errors import InputError
from offbeat.records import Problem
from offbeat.rewards.tools.parsing import predicted_calls
from offbeat.samples import Sample

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
HUB = {"smollm3": "HuggingFaceTB/SmolLM3-3B", "granite4": "ibm-granite/granite-4.0-350m"}
NAMES = [*sorted(file.stem for file in FOLDER.glob("*.jinja")), *HUB]
ONE_CALL_A_TURN = re.compile(r"(gptoss|llama3_1|llama3_2)(_training)?")  # the manual lists these

TOOLS = [schema("weather", city="string", days="integer"), schema("convert", value="number", code="string")]
CALLS = [
    tool_call("weather", {"city": "São Paulo", "days": 2}, "call00001"),
    tool_call("convert", {"code": "12", "value": 1.5}, "call00002"),
]
RESULTS = [
    result("RESULT one", name="weather", tool_call_id="call00001"),
    result("RESULT two", name="convert", tool_call_id="call00002"),
]
PROMPT = [{"role": "system", "content": "SYSTEM"}, user("QUESTION")]
ENDING = [assistant("ANSWER", reasoning_content="THOUGHT2"), user("AGAIN"), assistant("LAST")]
TOGETHER = [assistant("", *CALLS, reasoning_content="THOUGHT1"), *RESULTS, *ENDING]
IN_TURN = [
    assistant("", CALLS[0], reasoning_content="THOUGHT1"),
    RESULTS[0],
    assistant("", CALLS[1]),
    RESULTS[1],
    *ENDING,
]

THINKING = re.compile(
    r"<\|channel\|>analysis<\|message\|>THOUGHT\d<\|end\|><\|start\|>assistant"
    r"|\s*(THOUGHT\d|</?think>|\[/?THINK\]|<\|channel>thought|<channel\|>)\s*"
)


def without_thinking(text):
    """Whitespace that only parts a thought from its turn goes too."""
    return re.sub(r"\s*\0+\s*", "\0", THINKING.sub("\0", text))


def same_but_for_thinking(ours, theirs):
    def pattern(text):
        return r"\s*".join(map(re.escape, without_thinking(text).split("\0")))

    return ours == theirs or any(
        re.fullmatch(pattern(one), re.sub("\0", gap, without_thinking(other)))
        for one, other in [(ours, theirs), (theirs, ours)]
        for gap in ("", "\n", " ")
    )


def tokenizer_of(name):
    if name in HUB:
        return transformers.AutoTokenizer.from_pretrained(HUB[name])
    return byte_tokenizer((FOLDER / f"{name}.jinja").read_text(encoding="utf-8"), end="</s>")


@pytest.mark.parametrize("name", NAMES)
def test_each_turn_is_what_the_template_gives_and_reads_back(name):
    tokenizer = tokenizer_of(name)
    switch = re.search(r"\b(enable_thinking|thinking) is\b|\b(enable_thinking)\b", tokenizer.chat_template)
    for options in [{switch[1] or switch[2]: on} for on in (True, False)] if switch else [{}]:
        renderer, messages = renderer_of(tokenizer, chat_template_kwargs=options), TOGETHER
        problem = Problem(PROMPT, origin="row 1", tools=TOOLS)
        renderer.check_calls()
        renderer.check_calls(predicted_calls)
        if name.startswith(
            "diffusion_gemma"
        ):  # it is no causal model, and must write its own header after a result
            messages = TOGETHER[:1]
        if ONE_CALL_A_TURN.fullmatch(name):
            with pytest.raises(InputError, match=r"row 1.*(turn of its own|single tool-calls)"):
                turns(renderer, problem, messages)
            messages = IN_TURN
        check(renderer, problem, messages, options)


def check(renderer, problem, messages, options):
    def theirs(conversation, opened):
        """The exported template is the model's own, behind whatever makes up for what that cannot show."""
        return renderer.tokenizer.apply_chat_template(
            conversation,
            tools=[{"type": "function", "function": one} for one in TOOLS],
            chat_template=renderer.template.adapted.template,
            add_generation_prompt=opened,
            tokenize=False,
            **options,
        )

    starts = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    found = turns(renderer, problem, messages)
    for at, turn, following in zip(starts, found, [*found[1:], None], strict=True):
        message, before = messages[at], [*PROMPT, *messages[:at]]
        context, target = (renderer.decode(ids, special=True) for ids in (turn.context, turn.target))
        assert same_but_for_thinking(context, theirs(before, True)), (context, theirs(before, True))
        assert all(one["content"] in context for one in before) and "convert" in context

        body, whole = (
            renderer.decode(turn.context + turn.target[:-1], True),
            theirs([*before, message], False),
        )
        stops = "|".join(re.escape(renderer.decode([token], True)) for token in renderer.end_tokens)
        ends = [found.start() for found in re.finditer(rf"{stops}|\Z", whole)]
        assert any(same_but_for_thinking(body, whole[:end]) for end in ends[-3:]), (body, whole)
        assert turn.target[-1] in renderer.end_tokens and renderer.end_tokens.isdisjoint(turn.target[:-1])

        read, calls = renderer.read(turn.context, Sample(turn.target, None, False), TOOLS)
        thinks = not context.rstrip().endswith(("</think>", "<channel|>"))
        assert read["content"] == message["content"], target
        assert read.get("reasoning_content") == (message.get("reasoning_content") if thinks else None), target
        assert [one["function"] for one in read.get("tool_calls", ())] == [
            one["function"] for one in message.get("tool_calls", ())
        ]
        if calls and following:  # an episode that sampled this turn goes on in the same context
            results = [
                result_of(call, one["content"]) for call, one in zip(calls, messages[at + 1 :], strict=False)
            ]
            gap = renderer.between(Problem(before, tools=TOOLS), turn.target[-1], results)
            sampled = turn.context + turn.target + gap
            assert sampled == following.context, renderer.decode(sampled, True)
