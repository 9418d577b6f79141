"""Whatever token a chat template ends a turn with stops sampling. Each template has the shape of a real one."""

import re

import pytest
import tiny
from runs_support import train

from offbeat.chat.probing import turn_end_tokens
from offbeat.config import ModelSettings
from offbeat.models import load_model, load_tokenizer
from offbeat.models.loading import load_end_tokens

CALLS = "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"


def turns(each, after=""):
    prompt = "{% if add_generation_prompt %}<start>assistant{% endif %}"
    return "{% for m in messages %}" + each + "{% endfor %}" + prompt + after


CHATML = turns("<start>{{ m.role }}\n{{ m.content }}" + CALLS + "<end>\n")
TEMPLATES = {
    "chatml": (CHATML, {"<end>"}),
    "phi-3": (
        turns("<start>{{ m.content }}<end>\n", "{% if not add_generation_prompt %}<all>{% endif %}"),
        {"<end>"},
    ),
    "always opens a turn": (turns("<start>{{ m.content }}<end>", "<start>assistant"), {"<end>"}),
    "command": (
        turns("<start>{{ m.content }}{% if m.role == 'assistant' %}</answer>{% endif %}<end>"),
        {"<end>"},
    ),
    "gpt-oss": (
        turns(
            "<start>{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}<handover>{% else %}"
            "{{ m.content }}{{ '<return>' if loop.last and m.role == 'assistant' else '<end>' }}{% endif %}"
        ),
        {"<return>", "<handover>"},
    ),
    "gemma 4": (
        turns("<start>{{ m.content }}" + CALLS + "{{ '<handover>' if m.tool_calls else '<end>' }}"),
        {"<end>", "<handover>"},
    ),
    "glm": (
        turns(
            "{{ {'user': '<user>', 'tool': '<result>', 'assistant': '<start>'}[m.role] }}{{ m.content }}"
            + CALLS
        ),
        {"<user>", "<result>"},
    ),
    "plain text": ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", set()),
    "refuses": ("{{ raise_exception('no') }}", set()),
}


def tokenizer_with(template):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(sorted(set(re.findall(r"</?\w+>", template))), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


@pytest.mark.parametrize(("template", "expected"), TEMPLATES.values(), ids=TEMPLATES)
def test_the_ends_of_an_answer_and_of_a_tool_call_are_found(template, expected):
    tokenizer = tokenizer_with(template)
    assert set(tokenizer.convert_ids_to_tokens(list(turn_end_tokens(tokenizer, {})))) == expected


def test_an_end_that_no_config_lists_stops_sampling(settings, tmp_path):
    tokenizer = tokenizer_with(CHATML)
    source = tiny.save(tmp_path / "source", vocab_size=len(tokenizer))
    tokenizer.save_pretrained(source)
    config, end = tiny.config(model=source), tokenizer.convert_tokens_to_ids("<end>")
    ends = load_end_tokens(ModelSettings.of(config), load_tokenizer(ModelSettings.of(config)))
    assert (
        ends
        == load_model(ModelSettings.of(config), load_tokenizer(ModelSettings.of(config))).end_tokens
        == {tiny.END, end}
    )
    rows = list(train(settings, model=source, steps=1, **{"rollout.max_tokens": 60}).rollouts())
    ended = [row for row in rows if end in row["token_ids"]]
    assert ended and all(row["token_ids"].index(end) == len(row["token_ids"]) - 1 for row in ended)
    assert not any("<end>" in row["completion"] for row in ended)
