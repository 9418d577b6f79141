import json
import random
import re

import pytest

from offbeat.chat.calls import FORMS, Call, Reply, form_of, parse_reply
from offbeat.chat.thinking import THINKING

PROPERTIES = {"id": {"type": "string"}, "n": {"type": "integer"}, "on": {"type": "boolean"}}
TOOLS = [{"name": "f", "parameters": {"type": "object", "properties": PROPERTIES}}]
ARGUMENTS = {"id": "12", "n": 3, "on": False}
JSON = json.dumps(ARGUMENTS)
RIGHT = f'{{"name": "f", "arguments": {JSON}}}'
CALLS = {
    "qwen3": f"<tool_call>\n{RIGHT}\n</tool_call>",
    "qwen3.5": "<tool_call>\n<function=f>\n<parameter=id>\n12\n</parameter>\n<parameter=n>\n3\n</parameter>\n"
    "<parameter=on>\nFalse\n</parameter>\n</function>\n</tool_call>",
    "glm": "<tool_call>f\n<arg_key>id</arg_key>\n<arg_value>12</arg_value><arg_key>n</arg_key>"
    "<arg_value>3</arg_value><arg_key>on</arg_key><arg_value>false</arg_value>\n</tool_call>",
    "llama": f'<|python_tag|>{{"name": "f", "parameters": {JSON}}}',
    "llama function": f"<function=f>{JSON}</function>",
    "gemma": '<|tool_call>call:f{id:<|"|>12<|"|>,n:3,on:false}<tool_call|>',
    "mistral": f"[TOOL_CALLS]f[ARGS]{JSON}",
    "mistral id": f"[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{JSON}",
    "mistral list": f"[TOOL_CALLS] [{RIGHT}]",
    "lfm2": "<|tool_call_start|>[f(id='12', n=3, on=False)]<|tool_call_end|>",
    "deepseek": f"<｜tool▁call▁begin｜>f<｜tool▁sep｜>{JSON}<｜tool▁call▁end｜>",
    "deepseek v3": f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{JSON}\n```<｜tool▁call▁end｜>",
    "deepseek v4": '<｜DSML｜invoke name="f"><｜DSML｜parameter name="id" string="true">12</｜DSML｜parameter>'
    '<｜DSML｜parameter name="n" string="false">3</｜DSML｜parameter>'
    '<｜DSML｜parameter name="on" string="false">false</｜DSML｜parameter></｜DSML｜invoke>',
    "olmo": '<function_calls>f(id="12", n=3, on=false)</function_calls>',
    "kimi": f"<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{JSON}<|tool_call_end|>",
    "invoke": '<invoke name="f"><parameter name="id">12</parameter><parameter name="n">3</parameter>'
    '<parameter name="on">false</parameter></invoke>',
}
CALL = Call("f", ARGUMENTS)
each_form = pytest.mark.parametrize("text", CALLS.values(), ids=CALLS)


@each_form
def test_every_form_gives_the_same_call(text):
    assert parse_reply(f"<think>Hm.</think>\nWait. {text}", TOOLS) == Reply("Wait.", "Hm.", [CALL])
    assert parse_reply(f"{text}\n{text}<|eom_id|>", TOOLS) == Reply("", "", [CALL, CALL])


@each_form
def test_a_call_cut_anywhere_is_not_closed(text):
    for length in range(len(text)):
        assert not any(call.closed for call in parse_reply(text[:length], TOOLS).calls), text[:length]
    assert len(parse_reply(text[:-1], TOOLS).calls) == 1


@each_form
def test_a_call_inside_thinking_is_not_a_call(text):
    for opener, closer in list(THINKING.items())[:-3]:  # the last three have channels, and their own tests
        assert parse_reply(f"{opener}\n{text}{closer}No.") == Reply("No.", text)
        assert parse_reply(text, opened=f"assistant\n{opener}\n") == Reply("", text)
    assert parse_reply(text, TOOLS, opened="Use <think>.\nassistant\n").calls == [CALL]
    assert parse_reply(text, TOOLS, opened="<think>\n\n</think>\n\n").calls == [CALL]


def test_a_closer_alone_ends_thinking():
    assert parse_reply(f"{CALLS['qwen3']}</think>No.") == Reply("No.", CALLS["qwen3"])


def test_harmony_channels():
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    for header in (
        " to=functions.f<|channel|>commentary json",
        "<|channel|>commentary to=functions.f <|constrain|>json",
    ):
        call = f"{header}<|message|>{JSON}"
        assert parse_reply(call).calls == [CALL]
        assert parse_reply(f"{thought}{call}<|call|>") == Reply("", "Hm.", [CALL])
        assert [one.closed for one in parse_reply(thought + call[:-1]).calls] == [False]
    assert parse_reply(f"{thought}<|channel|>final<|message|>Set to=3.") == Reply("Set to=3.", "Hm.")


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (RIGHT.replace("arguments", "parameters"), 1),
        (f"{RIGHT}; {RIGHT}", 2),
        ("[f(id='12', n=3, on=False)]", 1),
        (f"Write {RIGHT}", 0),
        (f"{RIGHT} is how to call it.", 0),
        (f"```json\n{RIGHT}\n```", 0),
        ('{"name": "Anna"}', 0),
        ('{"name": "f", "parameters": {}, "description": "A schema."}', 0),
        ("[print(end='')]", 0),
        ("[]", 0),
    ],
)
def test_without_markers_only_a_whole_turn_is_a_call(text, count):
    assert parse_reply(text, TOOLS) == Reply("" if count else text, "", [CALL] * count)


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ('{"name": "f" "arguments": {"name": "Anna"}}', "not valid JSON: expecting ',' delimiter."),
        ("", "not valid JSON"),
        ('{"arguments": {}}', "no name"),
        ('{"name": "f", "arguments": [1]}', "not a JSON object"),
        ('{"name": "f", "arguments": {"a": "\\ud800"}}', "Unicode"),
        ('{"name": "f", "arguments": ' + '{"a": ' * 40 + "1" + "}" * 41, "too deeply"),
        ("<function=f>n=3</function>", "own tags"),
        ("[f(3)]", "name=value"),
        ("[f(n=open('x'))]", "literal"),
        pytest.param(f"[f(n={10**400}+1j)]", "literal", id="overflow"),
    ],
)
def test_an_attempt_that_cannot_be_read_says_why(body, error):
    [call] = parse_reply(f"<tool_call>{body}</tool_call>").calls
    assert call.name is None and call.closed and error in call.error


@pytest.mark.parametrize(
    ("text", "schema", "value"),
    [
        ("007", {"type": "string"}, "007"),
        ("007", {"type": "integer"}, 7),
        ("007", None, "007"),
        ("3", None, 3),
        ("  x\n", None, "  x\n"),
        ("[1, 'x', None]", {"type": "array"}, [1, "x", None]),
        ("null", {"type": "string"}, "null"),
        ("None", {"type": "string", "nullable": True}, None),
        ("3", {"anyOf": [{"type": "string"}, {"type": "null"}]}, "3"),
        ("3", {"enum": ["3", "4"]}, "3"),
        ("many", {"type": "integer"}, "many"),
    ],
)
def test_bare_values_take_the_type_of_their_schema(text, schema, value):
    tools = [{"name": "f", "parameters": {"properties": {"a": schema}}}]
    reply = parse_reply(
        f"<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>", tools
    )
    assert reply == Reply("", "", [Call("f", {"a": value})])


def test_strings_keep_what_looks_like_markup():
    code = 'a = {"b": [1]}\n```python\n</think></tool_call><tool_call>```'
    for text in (
        f"<tool_call>{json.dumps({'name': 'f', 'arguments': {'code': code}})}</tool_call>",
        f'<|tool_call>call:f{{code:<|"|>{code}<|"|>}}<tool_call|>',
        f"<|tool_call_start|>[f(code='{code}')]<|tool_call_end|>",
        f"[TOOL_CALLS]f[ARGS]{json.dumps({'code': code})}",
    ):
        assert parse_reply(text + " Done.") == Reply("Done.", "", [Call("f", {"code": code})])


@pytest.mark.parametrize("value", ["a <think>b</think> c", "</tool_call>", "</think>", CALLS["qwen3"]])
@pytest.mark.parametrize("thought", ["", "<think>Hm.</think>"])
def test_a_call_without_markers_keeps_the_tags_in_its_strings(value, thought):
    for text in (json.dumps({"name": "f", "parameters": {"id": value}}), f"[f(id={value!r})]"):
        assert parse_reply(thought + text, TOOLS) == Reply("", thought[7:10], [Call("f", {"id": value})])


def test_muse_and_inkling_write_a_turn_as_messages():
    call = CALLS["invoke"].replace("<invoke", "<atem:invoke").replace("</invoke", "</atem:invoke")
    muse = f" to=self<|message|>{call}<|eom|><|start|>assistant to=f<|message|><atem:function_calls>{call}"
    assert parse_reply(muse, TOOLS) == Reply("", call, [CALL])
    assert parse_reply(" to=user<|message|>Hi<|eot|>") == Reply("Hi")
    inkling = "<|content_thinking|>Hm.<|end_message|><|message_model|>"
    inkling += f'f<|content_invoke_tool_json|>{{"name":"f","args":{JSON}}}'
    assert parse_reply(inkling + "<|end_message|>") == Reply("", "Hm.", [CALL])
    assert [one.closed for one in parse_reply(inkling[:-1]).calls] == [False]


TAGGED = [
    "<tool_call>\n<function=f>\n<parameter=id>\n@\n</parameter>\n</function>\n</tool_call>",
    "<tool_call>f<arg_key>id</arg_key><arg_value>@</arg_value></tool_call>",
    '<function_calls><invoke name="f"><parameter name="id">@</parameter></invoke></function_calls>',
    '<｜DSML｜invoke name="f"><｜DSML｜parameter name="id" string="true">@</｜DSML｜parameter></｜DSML｜invoke>',
    '<|tool_call>call:f{id:<|"|>@<|"|>}<tool_call|>',
]


@pytest.mark.parametrize("form", TAGGED)
def test_a_value_reaches_a_tool_whole_or_not_at_all(form):
    before, after = (re.findall("<[^<>]+>", half) for half in form.split("@"))
    for value in ["", "a </think> b", *(f"a {tag} b" for tag in [before[0], *after[1:]])]:
        assert parse_reply(form.replace("@", value), TOOLS).calls == [Call("f", {"id": value})]
    for tags in (before[-1], after[0], "".join(after)):
        if tags != '<|"|>}<tool_call|>':
            calls = parse_reply(form.replace("@", f"a {tags} b"), TOOLS).calls
            assert all(call.name is None or call.arguments == {"id": f"a {tags} b"} for call in calls)


def test_a_value_that_is_left_open_does_not_swallow_the_next():
    [call] = parse_reply("<function=f><parameter=id>1<parameter=n>2</parameter></function>", TOOLS).calls
    assert call.name is None


@pytest.mark.parametrize(
    ("text", "call_id"),
    [(CALLS["mistral id"], "a1b2c3d4e"), (CALLS["kimi"], "functions.f:0"), (CALLS["qwen3"], None)],
)
def test_a_call_keeps_the_id_that_the_model_wrote(text, call_id):
    assert parse_reply(text).calls[0].id == call_id


@pytest.mark.parametrize(
    "text",
    [
        f"<|tool_call|>[{RIGHT}]",
        f"functools[{RIGHT}]",
        f'<|tools_prefix|>[{{"f": {JSON}}}]<|tools_suffix|>',
        f'<|START_ACTION|>[{{"tool_call_id": "0", "tool_name": "f", "parameters": {JSON}}}]<|END_ACTION|>',
        f"<|begin|>x1<|name|>f<|args|>{JSON}<|end|>",
        "<TOOLCALL>[f(id='12', n=3, on=False)]</TOOLCALL>",
    ],
)
def test_an_unknown_form_is_worked_out_from_one_call(text):
    assert parse_reply(f"Wait. {text}", TOOLS, known=FORMS | form_of(text)) == Reply("Wait.", "", [CALL])


def test_any_text_gives_calls_that_can_be_written_as_json():
    pieces = [
        *FORMS,
        *THINKING,
        *CALLS.values(),
        *"{}[](),:\"'\\=\n\0",
        "f(a=",
        "{1}",
        "b'x'",
        "<|channel|>",
    ]
    draw = random.Random(0)
    for _ in range(3000):
        text = "".join(piece[: draw.choice([99, 99, 30])] for piece in draw.choices(pieces, k=6))
        for call in parse_reply(text, TOOLS).calls:
            assert (call.name is None) == (call.error is not None)
            json.dumps(call.arguments)


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("", ""),
        ("a < b", "a < b"),
        ("<![CDATA[a\n</param></function> & b]]>", "a\n</param></function> & b"),
        ("a</function>b", None),
        ("a</param>b", None),
        ("<![CDATA[a", None),
    ],
)
def test_a_value_of_minicpm5_arrives_whole_or_not_at_all(written, value):
    tools = [{"name": "f", "parameters": {"properties": {"a": {"type": "string"}}}}]
    [call] = parse_reply(f'<function name="f"><param name="a">{written}</param></function>', tools).calls
    assert (call.name, call.arguments) == ((None, {}) if value is None else ("f", {"a": value}))
