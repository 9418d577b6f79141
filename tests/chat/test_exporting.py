"""A saved model's chat template, in transformers alone, writes the ids that the run trained on."""

import json

import pytest
import tiny
import transformers
from agents_support import add
from chat_support import assistant, byte_tokenizer, result, user

import offbeat
from offbeat.chat.exporting import needs_adapted_template, save_adapted_template
from offbeat.chat.messages import tool_call
from offbeat.chat.template import ChatTemplate
from offbeat.commands.export import export
from offbeat.config import Data, load_config
from offbeat.records import Problem

PLAIN = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
PLAIN += "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
STRICT = PLAIN.replace(
    "{{ m.role }}", "{{ m.role if m.role == loop.cycle('user', 'assistant') else raise_exception('No') }}"
)
CHAT = [
    {"role": "system", "content": "Be brief."},
    user("1 + 2?"),
    assistant("Wait.", tool_call("add", {"a": 1, "b": 2}), tool_call("add", {"a": 0, "b": 0})),
    result("3"),
    result("0"),
    assistant("3"),
]


@pytest.mark.parametrize(
    "template", [PLAIN, STRICT, None], ids=["no tools", "no roles either", "no template"]
)
def test_the_run_and_its_export_write_what_was_trained(template, tmp_path):
    tokenizer = byte_tokenizer(template)
    tiny.model(vocab_size=len(tokenizer), max_position_embeddings=4096).save_pretrained(tmp_path / "start")
    tokenizer.save_pretrained(tmp_path / "start")
    settings = {"steps": 1, "rollout.prompts": 1, "device": "cpu", "data.train": [{"messages": CHAT}]}
    run = offbeat.train(
        settings, model=tmp_path / "start", algorithm="sft", tools=[add], output=tmp_path / "run"
    )
    export(run, tmp_path / "export", step=0)
    line = next(run.rollouts())
    for folder in (run.path / "model", tmp_path / "export"):
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        ids = theirs.apply_chat_template(CHAT, tools=[add], return_dict=False)
        trained = line["prompt_ids"] + line["token_ids"]
        assert ids[: len(trained) - 1] == trained[:-1] and '"name": "add"' in theirs.decode(
            line["prompt_ids"]
        )
        assert ChatTemplate(theirs, Data()).adapted.prelude == ""  # a later run adds nothing more


def test_a_run_that_needs_nothing_keeps_the_published_template():
    def needs(template, prompt="Hi", **settings):
        return needs_adapted_template(byte_tokenizer(template), load_config(settings), [Problem(prompt)])

    system = {"data.system_prompt": "Be brief."}
    assert not any([needs(PLAIN), needs(PLAIN, **system), needs(STRICT), needs(None)])
    assert all([needs(PLAIN, CHAT[:5]), needs(STRICT, **system), needs(None, CHAT[:2])])


def test_a_processors_template_takes_pictures_beside_what_was_added(tmp_path):
    parts = STRICT.replace("{{ m.content }}", "{% for p in m.content %}{{ p.text or '<image>' }}{% endfor %}")
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": parts}))
    save_adapted_template(tokenizer := byte_tokenizer(STRICT), Data(), tmp_path)
    picture = [{"type": "image"}, {"type": "text", "text": "This."}]
    text = tokenizer.apply_chat_template(
        [CHAT[0], user(picture), CHAT[2], result(picture), result("0")],
        chat_template=json.loads((tmp_path / "chat_template.json").read_text())["chat_template"],
        tokenize=False,
    )
    assert "user\nBe brief.\n\n<image>This.<|im_end|>" in text
    assert "user\n<tool_response>\n<image>This.\n</tool_response>\n<tool_response>\n0\n" in text
