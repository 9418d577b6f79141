"""What the model sees, on a byte tokenizer with the habits of real ones."""

import pytest
import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from offbeat.config import Data
from offbeat.data import encode_prompt, encode_prompts, prompts, render_prompt
from offbeat.errors import InputError
from offbeat.records import Problem

TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
TURNS += "{% if add_generation_prompt %}[assistant]{% endif %}"
TOOLS = [{"name": "get_weather", "parameters": {"type": "object", "properties": {}}}]


def make_tokenizer(template=None, adds_start=True):
    alphabet = ["<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({token: at for at, token in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    if adds_start:
        core.post_processor = tokenizers.processors.TemplateProcessing(
            "<s> $A </s>", None, [("<s>", 0), ("</s>", 1)]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )


@pytest.mark.parametrize("template", [None, TURNS, "{{ bos_token }}" + TURNS, "{{ bos_token * 2 }}" + TURNS])
def test_exactly_one_start_token_and_no_end_token(template):
    ids = encode_prompt(Problem("Hi"), make_tokenizer(template), Data())
    assert (ids[0], ids.count(0), ids.count(1)) == (0, 1, 0)


def test_no_start_token_for_a_model_that_uses_none():
    assert 0 not in encode_prompt(Problem("Hi"), make_tokenizer(adds_start=False), Data())


def test_long_prompt_is_reported_and_left_out_and_the_rest_untouched(caplog):
    problems = [Problem("x" * (200 if n == 4 else n), origin=f"line {n}") for n in range(1, 11)]
    tokenizer = make_tokenizer(adds_start=False)
    kept = encode_prompts(problems, tokenizer, Data(), 64, "data.train")
    assert [len(prompt.ids) for prompt in kept] == [1, 2, 3, 5, 6, 7, 8, 9, 10]
    (message,) = caplog.messages
    assert "data.train: 1 of 10" in message and "line 4" in message
    assert len(encode_prompts(problems, tokenizer, Data(), 200, "data.train")) == 10
    with pytest.raises(InputError, match="every prompt is longer"):
        encode_prompts(problems[3:4], tokenizer, Data(), 64, "data.train")


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (TURNS, "[system]Be brief.[user]Hi[assistant]"),
        (
            "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + TURNS,
            "[user]Be brief.\n\nHi[assistant]",
        ),
        (
            TURNS.replace("in messages", "in messages if m.role != 'system'"),
            "[user]Be brief.\n\nHi[assistant]",
        ),
        (None, "Be brief.\n\nHi"),
    ],
)
def test_system_prompt_always_reaches_the_model(template, text):
    assert render_prompt(Problem("Hi"), make_tokenizer(template), Data(system_prompt="Be brief.")) == text


def test_messages_for_a_base_model_keep_their_own_system_message():
    problem = Problem([{"role": "system", "content": "Mine."}, {"role": "user", "content": "Hi"}])
    assert (
        render_prompt(problem, make_tokenizer(), Data(system_prompt="No."))
        == "Mine.\n\nUser: Hi\n\nAssistant:"
    )


def test_begun_reply_is_continued():
    problem = Problem([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well,"}])
    assert render_prompt(problem, make_tokenizer(TURNS), Data()) == "[user]Hi[assistant]Well,"


def test_template_gets_its_keywords_and_tools():
    tokenizer = make_tokenizer(
        "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}{{ mood }}" + TURNS
    )
    text = render_prompt(Problem("Hi", tools=TOOLS), tokenizer, Data(chat_template_kwargs={"mood": "!"}))
    assert text == "get_weather![user]Hi[assistant]"


def test_smollm2_gets_tools_in_the_system_message_and_otherwise_its_own_ids():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    system = render_prompt(Problem("Hi", tools=TOOLS), tokenizer, Data()).partition("<|im_end|>")[0]
    assert system.startswith("<|im_start|>system") and '"name": "get_weather"' in system
    expected = tokenizer.apply_chat_template(
        [{"role": "user", "content": "2 × 3?"}], add_generation_prompt=True
    )
    assert encode_prompt(Problem("2 × 3?"), tokenizer, Data()) == expected["input_ids"]


@pytest.mark.parametrize("template", [None, TURNS.replace("{% endfor", "</s><|turn|>{% endfor")])
@pytest.mark.parametrize("token", ["</s>", "<s>", "<|turn|>"])
def test_a_control_token_in_a_row_stays_text(template, token, caplog):
    tokenizer = make_tokenizer(template, adds_start=False)
    tokenizer.add_tokens([tokenizers.AddedToken("<|turn|>", special=not template), "<think>"])
    tokenizer.backend_tokenizer.decoder = tokenizers.decoders.ByteLevel()
    problem, plain = Problem(f"{token} <think>{token}b", origin="line 2"), Problem("<think>")
    ids, own = (one.ids for one in encode_prompts([problem, plain], tokenizer, Data(), None, "data.train"))
    added = set(tokenizer.added_tokens_decoder)
    assert [one for one in ids if one in added] == [one for one in own if one in added]
    assert tokenizer.decode(ids) == render_prompt(problem, tokenizer, Data())
    assert "line 2" in caplog.text and "data.rendered" in caplog.text
    assert encode_prompt(problem, tokenizer, Data(rendered=True)) == tokenizer.encode(problem.prompt)


def test_spelling_a_token_out_adds_no_space_under_sentencepiece():
    tokenizer = make_tokenizer(adds_start=False)
    tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace("_", "first")
    ids = encode_prompt(Problem("a</s>b"), tokenizer, Data())
    assert "".join(tokenizer.convert_ids_to_tokens(ids)) == "_a</s>b"


@pytest.mark.parametrize("template", [None, TURNS, TURNS * 2])
def test_prompts_tokenised_on_use_are_those_tokenised_at_once(template, monkeypatch):
    texts = [letter * count for letter in ("x", "é", "</s>") for count in range(1, 60, 3)]
    asked = [
        *texts,
        *([{"role": "system", "content": one}, {"role": "user", "content": "?"}] for one in texts),
    ]
    arguments = (
        list(map(Problem, asked)),
        make_tokenizer(template),
        Data(system_prompt="Hi."),
        150,
        "data.train",
    )
    expected = list(encode_prompts(*arguments))
    monkeypatch.setattr(prompts, "EAGER_PROBLEMS", 0)
    lazy = encode_prompts(*arguments)
    assert not any(lazy.ids) and list(lazy) == expected and 0 < len(expected) < len(asked)
    with pytest.raises(InputError, match="half of a Unicode character"):
        encode_prompts([Problem("\ud83d")], *arguments[1:])


def test_prompt_that_cannot_be_encoded_is_named():
    with pytest.raises(InputError, match="refuses line 3: Roles must alternate"):
        render_prompt(
            Problem("Hi", origin="line 3"),
            make_tokenizer("{{ raise_exception('Roles must alternate') }}"),
            Data(),
        )
    with pytest.raises(InputError, match="line 3 holds half of a Unicode character"):
        encode_prompt(Problem("\ud83d", origin="line 3"), make_tokenizer(), Data())
