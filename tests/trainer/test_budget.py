"""The default of `rollout.max_tokens`."""

import pytest
from transformers import AutoTokenizer

import offbeat
from offbeat.chat.template import ChatTemplate
from offbeat.commands.check import check
from offbeat.config import load_config
from offbeat.inputs.budget import default_max_tokens
from offbeat.records import Problem

PLAIN = "{% for message in messages %}{{ message.content }}{% endfor %}"
OPENS = PLAIN + "<think>"
MAY_THINK = PLAIN + "{% if enable_thinking is false %}<think></think>\n{% endif %}"
TOOLS = {"tools": [print]}
SHORT, LONG = Problem("a"), Problem("a" * 3000)


@pytest.mark.parametrize(
    ("template", "settings", "context", "problems", "expected"),
    [
        (PLAIN, {}, 32768, [SHORT], 512),
        (PLAIN, {}, 128, [SHORT], 96),
        (OPENS, {}, None, [SHORT], 8192),
        (MAY_THINK, {}, 32768, [SHORT], 8192),
        (MAY_THINK, {"data.chat_template_kwargs": {"enable_thinking": False}}, 32768, [SHORT], 512),
        (PLAIN, {"data.system_prompt": "Reason in <think> tags."}, 32768, [SHORT], 8192),
        (PLAIN, TOOLS, 32768, [SHORT], 512 + 8 * (256 + 1024)),
        (OPENS, {"gym": print, "rollout": {"max_turns": 2, "turn_tokens": 10}}, None, [], 8192 + 2 * 1034),
        (PLAIN, TOOLS, 4096, [SHORT], 3072),
        (PLAIN, TOOLS, 4096, [SHORT, LONG], 1096),
        (PLAIN, TOOLS, 4096, [SHORT] * 200 + [LONG], 3072),
    ],
)
def test_the_budget_follows_the_episode_the_template_and_the_context(
    tiny_model, template, settings, context, problems, expected
):
    config, tokenizer = load_config(settings), AutoTokenizer.from_pretrained(tiny_model)
    tokenizer.chat_template = template
    found = default_max_tokens(config, ChatTemplate(tokenizer, config.data), context, [problems])
    assert expected - 1 <= found <= expected  # a prompt may have a start token


def test_a_run_stores_its_budget_and_every_job_has_one(settings):
    settings["rollout"] = {"prompts": 1, "group_size": 2, "stop": list("abcdefgh")}
    settings |= {"reward": [settings["reward"], "overlong"], "steps": 1}
    assert check(load_config(settings, {"rollout.max_tokens": 7}))["max_tokens"] == 7
    assert check(load_config(settings))["max_tokens"] == 512
    run = offbeat.train(settings)
    assert run.config.rollout.max_tokens == 512 and run.metrics[0]["reward/overlong"] == 0
    given = {"rollout": settings["rollout"], "output": run.path / "scores"}
    assert offbeat.evaluate(settings["model"], data={"eval": [{"prompt": "a", "answer": 1}]}, **given)
    assert offbeat.generate(settings["model"], ["a"], stop=list("abcdefgh"))
