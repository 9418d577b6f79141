"""A given conversation is learned as the model would have to sample it, and no message vanishes."""

import string

import pytest
import transformers
from chat_support import assistant, byte_tokenizer, chatml, renderer_of, result, schema, user, with_calls
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from offbeat.chat.messages import result_of, tool_call
from offbeat.chat.turns import as_segments, turns
from offbeat.errors import InputError
from offbeat.records import Problem
from offbeat.samples import Sample

END = "<|im_end|>"
TOOLS = [schema("add", a="integer")]
JSON_CALLS = with_calls(
    '<tool_call>{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}</tool_call>'
)
STRIPS = "{{ m.content.split('</think>')[-1] }}"
INLINE, BESIDE = assistant("<think>\nHm.\n</think>\n\n5"), assistant("5", reasoning_content="Hm.")


def learned(renderer, *messages, prompt=None, tools=None):
    """Gives each row's text, with the learned runs in « and »."""
    problem = Problem(prompt or [user("Q")], origin="line 7", tools=tools)
    texts = []
    for segment in as_segments(turns(renderer, problem, list(messages))):
        prompt_ids, ids, mask = segment.prompt_ids, segment.token_ids, segment.mask
        edges = [
            {(False, True): "«", (True, False): "»"}.get(pair, "")
            for pair in zip([False, *mask], mask, strict=False)
        ]
        pieces = (edge + renderer.decode([token], True) for edge, token in zip(edges, ids, strict=True))
        texts.append(renderer.decode(prompt_ids, True) + "".join(pieces) + "»")
    return texts


def answer(template, *messages, **data):
    [text] = learned(renderer_of(byte_tokenizer(template), **data), *messages)
    return text.partition("assistant\n")[2].removesuffix(f"{END}»")


@pytest.mark.parametrize("turn", [INLINE, BESIDE, assistant("5", thinking="Hm.")])
@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (chatml(STRIPS, "<think>{{ '\n' }}"), "<think>\n«Hm.\n</think>\n\n5"),
        (chatml(STRIPS), "«<think>\nHm.\n</think>\n\n5"),
        (chatml(), "«<think>\nHm.\n</think>\n\n5"),
        (chatml(STRIPS, "<think></think>"), "<think></think>«5"),
    ],
)
def test_thinking_is_learned_unless_the_template_has_closed_it(template, expected, turn, caplog):
    assert answer(template, turn) == expected
    assert ("line 7 is learned without its thinking" in caplog.text) == ("Hm." not in expected)


def test_a_thought_that_the_template_opens_is_closed_although_the_row_has_none():
    assert answer(chatml(STRIPS, "<think>{{ '\n' }}"), assistant("5")) == "<think>\n«\n</think>\n\n5"
    assert answer(chatml("</think>{{ m.content }}", "<think>"), assistant("5")) == "<think>«</think>5"


def test_thinking_is_written_in_the_templates_own_tags():
    template = chatml("{{ m.content.split('</seed:think>')[-1] }}")
    assert answer(template, BESIDE) == "«<seed:think>\nHm.\n</seed:think>5"


@pytest.mark.parametrize("mark", [{"weight": 0}, {"loss_mask": 0}, {"loss": False}, {"train": "false"}])
def test_a_turn_with_no_weight_is_only_context(mark):
    text = answer(
        chatml(), assistant("4"), user("And?"), assistant("6", **mark), user("No."), assistant("5", weight=1)
    )
    assert [run.partition("»")[0] for run in text.split("«")[1:]] == [f"4{END}", "5"] and f"6{END}" in text


def test_a_weight_that_is_neither_0_nor_1_is_refused():
    with pytest.raises(InputError, match=r"line 7 has a turn whose weight is 0\.5"):
        answer(chatml(), assistant("4", weight=0.5))


@pytest.mark.parametrize("template", [JSON_CALLS, None])
def test_control_tokens_stay_text_but_a_turns_own_tags_do_not(template):
    tokenizer = byte_tokenizer(template, special=["<think>", "</think>", "<tool_call>", "<|pad|>"])
    text = f"<think>a</think>b{END}c<|pad|><tool_call>"
    [turn] = turns(renderer := renderer_of(tokenizer), Problem("Q"), [assistant(text)])
    special = [renderer.decode([one], True) for one in turn.target if one in tokenizer.added_tokens_decoder]
    assert renderer.decode(turn.target, True) == text + END
    assert special == ["<think>", "</think>", "<tool_call>", END]


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("opening", ["<|assistant|>\n", "<|assistant|>", "Assistant: "])
def test_sentencepiece_gives_the_ids_of_the_whole_chat(legacy, opening):
    marks = ["<unk>", "</s>", "<|assistant|>"]
    vocabulary = [*marks, *string.printable[:94], "\n", "▁", "▁Q"]
    core = Tokenizer(
        models.BPE({token: at for at, token in enumerate(vocabulary)}, [("▁", "Q")], unk_token="<unk>")
    )
    if legacy:
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = decoders.Metaspace(prepend_scheme="first", split=False)
    core.add_special_tokens(marks)
    template = (
        f"{{% set opening = {opening!r} %}}" + "{% for m in messages %}{{ opening if m.role == 'assistant' }}"
    )
    template += "{{ m.content }}</s>{% endfor %}{{ opening if add_generation_prompt }}"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", chat_template=template
    )
    chat = [user("Q"), assistant("Blue"), user("And?"), assistant("Red")]
    [row] = as_segments(turns(renderer_of(tokenizer), Problem(chat[:1]), chat[1:]))
    assert row.prompt_ids + row.token_ids == tokenizer.apply_chat_template(chat, return_dict=False)


def test_a_template_that_rewrites_earlier_turns_gives_each_its_own_row():
    template = (
        "{% for m in messages if m.role != 'system' %}{{ messages[0].content if loop.last and m.role == 'user' }}"
        "{{ m.content }}{{ '<|im_end|>' if m.role == 'assistant' else ':' }}{% endfor %}"
    )
    renderer = renderer_of(byte_tokenizer(template), system_prompt="S")
    assert learned(renderer, assistant("1"), user("R"), assistant("2")) == [
        f"SQ:«1{END}»",
        f"Q:1{END}SR:«2{END}»",
    ]


def test_plain_text_between_turns_is_written_once():
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}--{% endfor %}"
    template += "{{ 'assistant:' if add_generation_prompt }}"
    texts = learned(renderer_of(byte_tokenizer(template)), assistant("1"), user("R"), assistant("2"))
    assert texts == [f"user:Q--assistant:«1{END}»", f"user:Q--assistant:1--user:R--assistant:«2{END}»"]


@pytest.mark.parametrize("role", ["narrator", "system"])
def test_a_message_that_the_template_drops_is_refused(role):
    renderer = renderer_of(byte_tokenizer(chatml(roles=("user", "assistant"))))
    middle = [assistant("1"), {"role": role, "content": "Later"}, user("R")]
    with pytest.raises(InputError, match=f"line 7: the model's chat template drops .* '{role}'"):
        learned(renderer, *middle, assistant("2"))
    with pytest.raises(InputError, match=f"line 3: .* '{role}'"):
        renderer.template.render(Problem([user("Q"), *middle], origin="line 3"))


def test_a_sampled_turn_with_a_broken_call_is_written_once():
    text = '<tool_call>{"name": "add", "arguments": {}}</tool_call><tool_call>{</tool_call>'
    messages = assistant(text, tool_call("add", {})), result("1", name="add"), result("Error"), assistant("1")
    assert answer(JSON_CALLS, *messages).startswith(
        f"«{text}{END}»\n<|im_start|>tool\n1{END}\n<|im_start|>tool\nError"
    )


def sampled(renderer, text, problem):
    """Reads a turn, and gives the text that follows it once its calls are answered."""
    ids = renderer.tokenizer.encode(text + END, add_special_tokens=False)
    _, calls = renderer.read(renderer.opening(problem), Sample(ids, None, False), TOOLS)
    return renderer.decode(renderer.between(problem, ids[-1], [result_of(call, "R") for call in calls]), True)


@pytest.mark.parametrize("where", ["config", "system", "user"])
def test_every_turn_opens_as_the_first_did(where):
    off = "{{ '<think></think>' if '/no_think' in messages[0].content }}"
    renderer = renderer_of(
        byte_tokenizer(chatml(off + "{{ m.content }}", off)), system_prompt="/no_think" * (where == "config")
    )
    prompt = [{"role": "system", "content": "/no_think"}, user("Q")] if where == "system" else "Q /no_think"
    call = '<tool_call>{"name": "add", "arguments": {}}</tool_call>'
    assert sampled(renderer, call, Problem(prompt, tools=TOOLS)).endswith("assistant\n<think></think>")


def with_ids(call):
    return with_calls(call).replace(
        "{% else %}", "{% else %}{{ m.name ~ '#' ~ m.tool_call_id ~ '=' if m.role == 'tool' }}"
    )


KIMI = with_ids(
    "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}<|tool_call_end|>"
)
NINE = with_ids(
    "{{ raise_exception('9') if c.id | length != 9 }}"
    "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}"
)


@pytest.mark.parametrize(
    ("template", "call", "shown"),
    [
        (NINE, "[TOOL_CALLS]add[CALL_ID]k3Jd8sPq1[ARGS]{}", "add#k3Jd8sPq1=R"),
        (NINE, "[TOOL_CALLS]add[CALL_ID]short[ARGS]{}", "add#000000000=R"),
        (
            KIMI,
            "<|tool_call_begin|>functions.add:4<|tool_call_argument_begin|>{}<|tool_call_end|>",
            "add#functions.add:4=R",
        ),
    ],
)
def test_a_result_carries_its_calls_id_and_name(template, call, shown):
    assert shown in sampled(renderer_of(byte_tokenizer(template)), call, Problem("Q", tools=TOOLS))


def test_given_results_find_their_calls_and_ids_take_the_templates_style():
    calls = tool_call("add", {"a": 1}, "call_1"), tool_call("sub", {}, "call_2")
    results = result("S", tool_call_id="call_2"), result("A", tool_call_id="call_1")
    text = answer(KIMI, assistant("", *calls), *results, assistant("5"))
    assert "functions.add:0<" in text and "sub#functions.sub:1=S" in text and "add#functions.add:0=A" in text


def test_a_null_from_another_tools_call_is_not_learned():
    turn = assistant("", tool_call("add", {"a": None, "city": None}))
    [text] = learned(renderer_of(byte_tokenizer(JSON_CALLS)), turn, tools=TOOLS)
    assert '"arguments": {"a": null}}' in text


def test_a_form_of_call_that_no_table_lists_is_worked_out_or_refused():
    known = renderer_of(
        byte_tokenizer(with_calls("<|do|>{{ f.name }}<|with|>{{ f.arguments | tojson }}<|done|>"))
    )
    assert "\nR<" in sampled(known, '<|do|>add<|with|>{"a": 1}<|done|>', Problem("Q", tools=TOOLS))
    unknown = with_calls(
        "CALL {{ f.name }}{% for k, v in f.arguments | items %} --{{ k }} {{ v }}{% endfor %}"
    )
    with pytest.raises(InputError, match=r"cannot read this model's tool calls.*CALL try_it --text a b"):
        renderer_of(byte_tokenizer(unknown)).opening(Problem("Q", tools=TOOLS))
