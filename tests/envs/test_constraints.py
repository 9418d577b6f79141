"""Constrained decoding: the grammar of each chat format, both engines, the learner, and a run."""

import json
import threading

import anthropic
import numpy as np
import openai
import pydantic
import pytest
import tiny
import torch
from chat_support import byte_tokenizer, chatml, renderer_of, user, with_calls
from runs_support import train

from offbeat.config import LearnerSettings, SamplerSettings, load_config
from offbeat.config.schema import Rollout
from offbeat.envs import Sampling
from offbeat.envs.constraints import Constraint
from offbeat.envs.context import Context
from offbeat.envs.endpoint import Endpoint
from offbeat.envs.exchanges import Exchange, answer
from offbeat.envs.wire import ChatCompletions
from offbeat.errors import InputError
from offbeat.inference import generate, load_sampler
from offbeat.learner import LocalLearner
from offbeat.models import LanguageModel
from offbeat.models.grammars import Matcher
from offbeat.records import Problem, Segment, Trajectory
from offbeat.samples import Request, Sample, Truncation

SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["a"],
    "additionalProperties": False,
}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
TOOLS = {"tools": [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in "fg"]}
HERMES = '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>'
XML = (
    "<tool_call><function={{ f.name }}>{% for k, v in f.arguments.items() %}<parameter={{ k }}>"
    "{{ v if v is string else v | tojson }}</parameter>{% endfor %}</function></tool_call>"
)
THINKS = "{{ m.content.split('</think>')[-1] }}"
TOKENIZERS = {
    "text tags": lambda: byte_tokenizer(with_calls(HERMES)),
    "special tags": lambda: byte_tokenizer(with_calls(HERMES), special=("<tool_call>", "</tool_call>")),
    "mistral": lambda: byte_tokenizer(with_calls("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")),
    "no JSON": lambda: byte_tokenizer(with_calls(XML)),
    "may think": lambda: byte_tokenizer(chatml(THINKS), special=("<think>", "</think>")),
    "must think": lambda: byte_tokenizer(chatml(THINKS, "<think>"), special=("<think>", "</think>")),
}


def request_of(**body):
    return ChatCompletions(json.dumps({"messages": [user("Hi")]} | body).encode(), "any").request


def answered(renderer, request, write):
    """Answers a request with the ids that `write` makes of a matcher for its grammar."""
    problem, sent = Problem(request.messages, tools=request.tools), []
    context = Context(Trajectory(problem), renderer, Rollout(), Sampling(9999, 1.0), 0)
    context.open(problem)
    episode = answer(context, Exchange(request, sent.append, threading.Event()))
    ids = write(Matcher(renderer, next(episode).request.grammar))
    with pytest.raises(StopIteration):
        episode.send([Sample(ids, [0.0] * len(ids), False)])
    return sent[-1]


@pytest.mark.parametrize("name", TOKENIZERS)
def test_any_walk_through_a_grammar_is_read_as_what_was_asked_for(name):
    renderer, draws = renderer_of(TOKENIZERS[name]()), np.random.default_rng(0)

    def walk(matcher):
        ids = []
        while not renderer.end_tokens & set(ids[-1:]):
            allowed = np.flatnonzero(np.unpackbits(bytearray(matcher.allowed(ids)), bitorder="little"))
            ids.append(
                int(draws.choice(allowed[: 20 if len(allowed) > 100 else None]))
            )  # thoughts stay short
        return ids

    def outcomes(walks, **body):
        found = set()
        for _ in range(walks):
            done = answered(renderer, request_of(**body), walk)
            calls = [call["function"] for call in done.message.get("tool_calls", ())]
            assert done.finish_reason == ("tool_calls" if calls else "stop")
            for value in [call["arguments"] for call in calls] or [json.loads(done.message["content"])]:
                assert value in [{"a": a} for a in range(1, 10)]
            found.add("".join(call["name"] for call in calls))
        return found

    assert outcomes(3, **FORMAT) == {""}
    assert outcomes(2, **TOOLS, tool_choice={"type": "function", "function": {"name": "g"}}) == {"g"}
    assert outcomes(8, **TOOLS, **FORMAT, parallel_tool_calls=False) <= {"", "f", "g"}
    assert "" not in outcomes(4, **TOOLS, tool_choice="required")


@pytest.mark.parametrize("special", [(), ("<think>", "</think>")])
def test_thinking_is_free_and_stays_out_of_the_json(special):
    tokenizer = byte_tokenizer(chatml(THINKS), special=special)
    ids = tokenizer.encode('<think>Not {JSON.</think>\n\n{"a": 3}<|im_end|>')
    done = answered(renderer_of(tokenizer), request_of(**FORMAT), lambda _: ids)
    assert (done.message["content"], done.message["reasoning_content"]) == ('{"a": 3}', "Not {JSON.")
    assert done.finish_reason == "stop"


def test_a_format_leaves_room_for_calls_and_several_may_follow_each_other():
    tokenizer = TOKENIZERS["special tags"]()
    text = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>' * 2 + "<|im_end|>"
    renderer, ids = renderer_of(tokenizer), tokenizer.encode(text)
    for parallel in (True, False):
        constraint = Constraint(renderer, request_of(**TOOLS, **FORMAT, parallel_tool_calls=parallel), [])
        assert constraint.is_met_by(ids) == parallel and constraint.is_met_by(tokenizer.encode('{"a":2}'))


def test_a_schema_or_an_engine_that_cannot_be_obeyed_is_refused():
    unmet = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "uniqueItems": True}}}
    with pytest.raises(InputError, match=r"cannot be constrained to this schema.*uniqueItems"):
        Constraint(renderer_of(TOKENIZERS["text tags"]()), request_of(response_format=unmet), [])
    endpoint = Endpoint("any", load_config({"rollout.engine": "vllm"}))
    with endpoint.serving("127.0.0.1"), endpoint.new_key() as (key, _):
        chat = openai.OpenAI(base_url=endpoint.base_url, api_key=key).chat.completions
        with pytest.raises(openai.BadRequestError, match="cannot obey response_format"):
            chat.create(model="any", messages=[user("Hi")], **FORMAT)


@pytest.fixture(scope="module")
def tokenizer():
    return TOKENIZERS["special tags"]()


def built(tokenizer):
    """Its logits are more than the tokens, as most models' are."""
    return tiny.model(vocab_size=len(tokenizer) + 45, eos_token_id=tokenizer.eos_token_id)


@pytest.mark.parametrize(
    ("path", "dtype", "top_k"),
    [("auto", "float32", None), ("auto", "bfloat16", 4), ("plain", "float32", None)],
)
def test_the_sampler_and_the_learner_normalise_over_the_allowed_tokens(tokenizer, path, dtype, top_k):
    settings = {"speed": {"path": path}, "dtype": dtype}
    config, plain, end = tiny.config(**settings), built(tokenizer), tokenizer.eos_token_id

    def model(trainable):
        return LanguageModel(built(tokenizer), tokenizer, tiny.model_settings(**settings), trainable)

    sampler = load_sampler(model(False), SamplerSettings.of(config))
    (learner := LocalLearner(model(True), LearnerSettings.of(config))).tune()
    prompt, grammar = tokenizer.encode("Hi"), "start: /[ab]{3}[0-9]{2}/"
    rule = top_k and Truncation(top_k)
    bound, free = generate(
        sampler,
        [Request(prompt, list(range(8)), 9, 0.7, truncation=rule, grammar=g) for g in (grammar, None)],
    )
    allowed = [tokenizer.encode("ab")] * 3 + [tokenizer.encode("0123456789")] * 2 + [[end]]
    samples = [Segment(prompt).with_turn(one, grammar).train_sample(temperature=0.7) for one in bound]
    samples += [Segment(prompt).with_turn(one).train_sample(temperature=0.7) for one in free]
    scored, atol = learner.logprobs(samples), 1e-4 if dtype == "float32" else 0.1
    for one, found in zip(bound + free, scored, strict=True):
        np.testing.assert_allclose(found, one.logprobs, atol=atol)
    for one in bound:
        logits = plain(torch.tensor([prompt + one.token_ids])).logits[0, len(prompt) - 1 : -1].detach() / 0.7
        for at, (token, ids) in enumerate(zip(one.token_ids, allowed, strict=True)):
            kept = one.candidates[at] if top_k else ids
            assert token in kept and set(kept) <= set(ids)
            assert abs(logits[at, token] - logits[at, kept].logsumexp(0) - one.logprobs[at]) < atol
    assert len({tuple(one.token_ids) for one in bound}) > 2 and sampler.tuned == (path == "auto")


class Digit(pydantic.BaseModel):
    a: int = pydantic.Field(ge=1, le=9)


def test_constrained_turns_train_without_a_gap_and_again_from_their_files(tokenizer, tmp_path):
    built(tokenizer).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    client, other = openai.OpenAI(api_key="none yet"), anthropic.Anthropic(api_key="none yet")

    def solve(row, base_url, api_key):
        ours, theirs = (one.with_options(base_url=base_url, api_key=api_key) for one in (client, other))
        messages = [user("Hi")]
        for given in ({"max_tokens": 3, "top_logprobs": 2}, FORMAT):
            said = ours.chat.completions.create(model="any", messages=messages, **given).choices[0].message
            messages += [said, user("More")]
        parsed = ours.responses.parse(model="any", input="Hi", text_format=Digit).output_parsed
        forced = {
            "tools": [{"name": "f", "input_schema": SCHEMA}],
            "tool_choice": {"type": "tool", "name": "f"},
        }
        [call] = theirs.messages.create(model="any", max_tokens=99, messages=[user("Hi")], **forced).content
        return json.loads(said.content)["a"] + parsed.a + call.input["a"]

    common = {"model": str(tmp_path / "model"), "steps": 1, "dtype": "float32", "algorithm": "grpo"}
    rollout = {"prompts": 1, "group_size": 3, "max_tokens": 200}
    run = train(common, agent=solve, rollout=rollout, output=str(tmp_path / "a"))
    [row] = run.metrics
    assert row["sampler_gap"] < 1e-4 and row["grad_norm"] > 0 and row["stop/error"] == 0
    assert [len(line["grammars"]) for line in run.rollouts(0)] == [1] * 3
    again = train(
        common, data={"rollouts": str(run.path)}, rollout={"prompts": 1}, output=str(tmp_path / "b")
    )
    assert again.metrics[0]["grad_norm"] == pytest.approx(row["grad_norm"], rel=1e-3)
