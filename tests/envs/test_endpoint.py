"""The endpoint, through the real `openai` client: under an agent in training, and as `offbeat serve`."""

import contextlib
import http.client
import json
import threading
import time

import openai
import pytest
import tiny
import torch
import transformers
from agents_support import END, add, call, play, play_one, save_caller

from offbeat.commands import serve
from offbeat.config import load_config
from offbeat.errors import RunError
from offbeat.records import Problem, Trajectory
from offbeat.rewards import Scorer

TOOLS = [transformers.utils.get_json_schema(add)]
HI = [{"role": "user", "content": "Hi"}]
TURNS = ["So. " + call(a=1, b=2) + END, "3" + END]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_caller(tmp_path_factory.mktemp("caller"))


def asker(base_url, api_key):
    client = openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0)
    return lambda messages, **more: client.chat.completions.create(model="any", messages=messages, **more)


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_continues_one_row_with_the_sampled_ids(model, stream):
    def run(row, base_url, api_key):
        chat = openai.OpenAI(base_url=base_url, api_key=api_key).chat.completions

        def ask(messages):
            given = {"model": "any", "messages": messages, "tools": TOOLS, "temperature": 0}
            if not stream:
                return chat.create(**given).choices[0]
            with chat.stream(**given) as chunks:
                return chunks.get_final_completion().choices[0]

        first = ask(messages := [{"role": "user", "content": row["prompt"]}])
        [asked] = first.message.tool_calls
        assert (first.finish_reason, first.message.content) == ("tool_calls", "So.")
        result = str(add(**json.loads(asked.function.arguments)))
        messages += [first.message, {"role": "tool", "tool_call_id": asked.id, "content": result}]
        return ask(messages).message.content

    done, engine = play_one(TURNS, model=model, agent=run)
    between = f"\n<|im_start|>tool\n3{END}\n<|im_start|>assistant\n"
    assert done.spans == [(TURNS[0], True), (between, False), (TURNS[1], True)]
    assert (done.score.reward, done.segments[1:], done.tool_calls) == (1, [], 1)
    assert {request.temperature for request in engine.requests} == {1.0}


def test_a_changed_history_or_a_second_branch_starts_a_new_row(model):
    async def run(row, base_url, api_key):
        chat = openai.AsyncOpenAI(base_url=base_url, api_key=api_key).chat.completions
        said = (await chat.create(model="any", messages=HI)).choices[0].message.content
        for turn, text in [(said, "More"), (said, "Again"), ("Something else", "More")]:
            await chat.create(
                model="any",
                messages=[*HI, {"role": "assistant", "content": turn}, {"role": "user", "content": text}],
            )
        return 0.25

    done, engine = play_one(["a" + END, "b" + END], model=model, agent=run)
    branch, changed = done.segments[1:]
    assert branch.prompt_ids == done.first.prompt_ids + done.first.token_ids[:2]
    assert "Something else" in engine.tokenizer.decode(changed.prompt_ids)
    rows = [segment.ids[:-2] for segment in done.segments]
    assert rows == [request.prompt_ids for request in engine.requests[1:]]
    assert (done.length, done.score.reward, done.score.parts) == (8, 0.25, {"agent": 0.25})


def post(base_url, api_key, body, path="/v1/chat/completions"):
    with contextlib.closing(http.client.HTTPConnection(base_url.split("/")[2])) as connection:
        connection.request("POST", path, body, {"Authorization": f"Bearer {api_key}"})
        response = connection.getresponse()
        return response.status, json.load(response)["error"]["message"]


BAD = [
    (b"{", 400, "not a chat completion request"),
    (b"\xff", 400, "not a chat completion request"),
    (b"[" * 100_000, 400, "not a chat completion request"),
    (b" " * 9_000_000, 413, "larger than 8 MiB"),
    ({"messages": []}, 400, "messages"),
    ({"messages": [{"role": "robot", "content": "x"}]}, 400, "role 'robot'"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "not text"),
    ({"messages": HI, "max_tokens": 0}, 400, "max_tokens"),
    ({"messages": HI, "stop": ""}, 400, "stop"),
    ({"messages": HI, "n": 2}, 400, "one choice"),
    ({"messages": HI, "tools": [{"function": {}}]}, 400, "no name"),
    ({"messages": [{"role": "user", "content": "x" * 5000}]}, 400, "context of 4096"),
]


def test_bad_requests_and_keys_are_refused_and_harm_nothing(model):
    keys, refusals = [], []

    def run(row, base_url, api_key):
        for key in ["wrong", *keys]:
            with pytest.raises(openai.AuthenticationError):
                asker(base_url, key)(HI)
        keys.append(api_key)
        refusals.extend(post(base_url, api_key, json.dumps(b) if isinstance(b, dict) else b) for b, *_ in BAD)
        assert post(base_url, api_key, "", "/v1/responses")[0] == 404
        return asker(base_url, api_key)(HI).choices[0].message.content

    batch, _ = play(["3" + END], model=model, agent=run, rollout={"group_size": 2, "concurrency": 1})
    assert (
        batch.groups[0].rewards == [1, 1] and batch.metrics["rows_per_episode"] == batch.metrics["turns"] == 1
    )
    for (status, message), (_, expected, cause) in zip(refusals, BAD * 2, strict=True):
        assert status == expected and cause in message


@pytest.mark.parametrize(("limit", "value"), [("max_turns", 2), ("max_tokens", 45)])
def test_an_agent_that_never_stops_is_stopped_and_scored(model, limit, value):
    def run(row, base_url, api_key):
        messages = HI
        while True:
            messages = [*messages, asker(base_url, api_key)(messages).choices[0].message, *HI]

    done, _ = play_one(["3" + END], model=model, agent=run, rollout={limit: value})
    assert (done.stop_reason, len(done.turns), done.score.reward) == (limit, 2, 1)
    assert [message["role"] for message in done.messages] == ["assistant", "user", "assistant"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: time.sleep(2), "did not answer within"),
        (lambda: [1], "not a finite"),
    ],
)
def test_an_agent_that_always_breaks_stops_the_run(model, body, cause):
    with pytest.raises(RunError, match=f"agent broke in every episode.*{cause}"):
        play([], model=model, agent=lambda row, base_url, api_key: body(), rollout={"tool_timeout": 0.5})


@pytest.fixture(scope="module")
def served(model):
    """The base URL of `offbeat serve`, and its runner."""
    found, ready, make = [], threading.Event(), serve.runner_of

    @contextlib.contextmanager
    def noting(*given):
        with make(*given) as runner:
            found.append(runner)
            yield runner

    def work():
        with contextlib.suppress(RunError):
            serve.serve(model, {"dtype": "float32"}, 0, lambda url: found.append(url) or ready.set())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(serve, "runner_of", noting)
        (thread := threading.Thread(target=work, daemon=True)).start()
        assert ready.wait(200)
    yield found[::-1]
    found[0]._failure = RunError()
    thread.join()


def test_serve_gives_the_models_own_logprobs_and_streams_the_same_text(served, model):
    ask, given = asker(served[0], "any"), {"max_tokens": 30, "seed": 1, "temperature": 0.7}
    whole = ask(HI, logprobs=True, extra_body={"return_token_ids": True}, **given)
    [choice] = whole.choices
    plain = transformers.AutoModelForCausalLM.from_pretrained(model)
    expected = tiny.reference_logprobs(plain, whole.prompt_token_ids, choice.token_ids, 0.7)
    torch.testing.assert_close(
        torch.tensor([t.logprob for t in choice.logprobs.content]), expected, atol=1e-4, rtol=0
    )
    assert (choice.finish_reason, whole.usage.completion_tokens) == ("length", 30)
    text = choice.message.content
    *chunks, usage = ask(HI, stream=True, stream_options={"include_usage": True}, **given)
    assert len(chunks) > 20 and "".join(c.choices[0].delta.content for c in chunks) == text
    assert usage.usage == whole.usage and chunks[-1].choices[0].finish_reason == "length"
    stop = text[-70:-66]
    assert (
        "".join(c.choices[0].delta.content for c in ask(HI, stream=True, stop=stop, **given))
        == text.partition(stop)[0]
    )
    assert [one.id for one in openai.OpenAI(base_url=served[0], api_key="any").models.list()] == [model]


def test_the_judge_speaks_to_serve_and_finds_no_verdict_in_a_random_model(served):
    reward = {"judge": {"base_url": served[0], "model": "any", "prompt": "Is it good?", "max_tokens": 5}}
    with Scorer(load_config({"reward": reward}).reward) as scorer:
        [score], _ = scorer.for_evaluation().score([Trajectory(Problem("Hi"), "Hello")])
    assert score.reward is None and "cut off before its verdict" in score.error


def test_a_client_that_hangs_up_frees_its_cache(served, monkeypatch):
    base_url, runner = served
    engine, aborted = runner.engines["policy"], threading.Event()
    abort = engine.abort
    monkeypatch.setattr(engine, "_ends", engine._ends[:0])
    monkeypatch.setattr(engine, "abort", lambda key: abort(key) or aborted.set())
    with asker(base_url, "any")(HI, stream=True, max_tokens=4000) as chunks:
        next(chunks)
    assert aborted.wait(30) and not engine.scheduler.blocks.references.any()
    assert asker(base_url, "any")(HI, max_tokens=2).usage.completion_tokens == 2
