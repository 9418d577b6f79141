"""The endpoint, through the real clients: under an agent in training, and as `offbeat serve`."""

import contextlib
import functools
import http.client
import json
import threading
import time

import anthropic
import openai
import pytest
import tiny
import torch
import transformers
from agents_support import END, add, call, play, play_one, save_caller
from chat_support import chatml

from offbeat.commands import serve
from offbeat.config import load_config
from offbeat.errors import InputError, RunError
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


def through_responses(base_url, api_key, stream):
    responses, items = openai.OpenAI(base_url=base_url, api_key=api_key).responses, list(HI)

    def ask():
        given = {"model": "any", "input": items, "tools": [{"type": "function"} | TOOLS[0]["function"]]}
        if not stream:
            return responses.create(**given, instructions="Add.")
        with responses.stream(**given, instructions="Add.") as events:
            return events.get_final_response()

    thought, _, asked = (first := ask()).output
    assert (thought.content[0].text, first.output_text) == ("Hm.", "So.")
    result = str(add(**json.loads(asked.arguments)))
    items += [*first.output, {"type": "function_call_output", "call_id": asked.call_id, "output": result}]
    return ask().output_text


def through_messages(base_url, api_key, stream):
    client, messages = anthropic.Anthropic(base_url=base_url, api_key=api_key).messages, list(HI)
    given = {"model": "any", "max_tokens": 200, "system": "Add.", "thinking": {"type": "adaptive"}}
    given["tools"] = [{"name": "add", "input_schema": TOOLS[0]["function"]["parameters"]}]

    def ask():
        if not stream:
            return client.create(messages=messages, **given)
        with client.stream(messages=messages, **given) as events:
            return events.get_final_message()

    thought, said, asked = (first := ask()).content
    assert (thought.thinking, said.text, first.stop_reason) == ("Hm.", "So.", "tool_use")
    result = {"type": "tool_result", "tool_use_id": asked.id, "content": str(add(**asked.input))}
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    return ask().content[0].text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("through", [through_responses, through_messages])
def test_a_tool_loop_in_the_other_apis_continues_one_row_too(model, through, stream):
    turns = ["<think>Hm.</think>" + TURNS[0], TURNS[1]]
    done, engine = play_one(turns, model=model, agent=lambda row, url, key: through(url, key, stream))
    assert [text for text, _ in done.spans] == [
        turns[0],
        f"\n<|im_start|>tool\n3{END}\n<|im_start|>assistant\n",
        turns[1],
    ]
    assert (done.score.reward, done.segments[1:], done.tool_calls) == (1, [], 1)
    assert "system\nAdd." in engine.tokenizer.decode(done.first.prompt_ids)


def test_in_training_a_request_sets_the_template_and_the_calls_but_not_the_sampling(model):
    def run(row, base_url, api_key):
        ask, off = asker(base_url, api_key), {"chat_template_kwargs": {"enable_thinking": False}}
        assert len(ask(HI, n=2, top_p=0.5, extra_body={"top_k": 2}).choices) == 2
        ask(HI, extra_body=off), ask(HI, reasoning_effort="none"), ask(HI, reasoning_effort="low")
        assert len(ask(HI, tools=TOOLS, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
        return 1

    template = chatml(opening="{{ reasoning_effort }}{{ 'off' if enable_thinking is false }}")
    options = {"data.chat_template_kwargs": {"chat_template": template}}
    done, engine = play_one([call(a=1, b=2) * 2 + END], model=model, agent=run, **options)
    endings = [engine.tokenizer.decode(one.prompt_ids).rpartition("\n")[2] for one in engine.requests]
    assert endings == ["", "", "off", "off", "low", ""] and len(done.segments) == 6
    assert {one.truncation for one in engine.requests} == {None} and engine.requests[
        0
    ].seeds != engine.requests[1].seeds
    assert engine.requests[-1].stop == ("</tool_call>",)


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


def post(base_url, api_key, body, path="/v1/chat/completions", **headers):
    with contextlib.closing(http.client.HTTPConnection(base_url.split("/")[2])) as connection:
        connection.request("POST", path, body, {"Authorization": f"Bearer {api_key}"} | headers)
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
    ({"messages": HI, "presence_penalty": 1}, 400, "cannot obey presence_penalty=1"),
    ({"messages": HI, "guided_regex": "a"}, 400, "cannot obey guided_regex"),
    ({"messages": HI, "reasoning_effort": "high"}, 400, "no levels of effort"),
    ({"messages": HI, "chat_template_kwargs": {"chat_template": "x"}}, 400, "Leave chat_template out"),
    ({"messages": HI, "tool_choice": "required"}, 400, "not among the tools"),
    ({"messages": HI, "response_format": {"type": "json_object"}}, 400, "this model's tokenizer"),
    ({"messages": HI, "tools": [{"function": {}}]}, 400, "no name"),
    ({"messages": [{"role": "user", "content": "x" * 5000}]}, 400, "context of 4096"),
]
OTHER_APIS = [
    ("responses", {"input": "Hi", "previous_response_id": "a"}, "stores no responses"),
    ("responses", {"input": "Hi", "tools": [{"type": "web_search"}]}, "web_search"),
    ("responses", {"input": [{"type": "item_reference"}]}, "item_reference"),
    ("responses", {"input": "Hi", "text": {"verbosity": "low"}}, "cannot obey verbosity"),
    ("messages", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "image"),
    ("messages", {"messages": HI, "thinking": {"type": "enabled", "budget_tokens": 1024}}, "no budget"),
    ("messages", {"messages": HI, "mcp_servers": [{}]}, "cannot obey mcp_servers"),
]


def test_bad_requests_and_keys_are_refused_and_harm_nothing(model):
    keys, refusals = [], []

    def run(row, base_url, api_key):
        for key in ["wrong", *keys]:
            with pytest.raises(openai.AuthenticationError):
                asker(base_url, key)(HI)
        keys.append(api_key)
        refusals.extend(post(base_url, api_key, json.dumps(b) if isinstance(b, dict) else b) for b, *_ in BAD)
        assert post(base_url, api_key, "", "/v1/embeddings")[0] == 404
        for path, body, cause in OTHER_APIS:
            status, message = post(base_url, api_key, json.dumps(body), f"/v1/{path}")
            assert status == 400 and cause in message
        return (
            asker(base_url, api_key)(HI, presence_penalty=0, user="me", reasoning_effort="none")
            .choices[0]
            .message.content
        )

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


def test_an_agent_that_retries_a_refused_request_for_ever_is_timed_out(model):
    def run(row, base_url, api_key):
        while post(base_url, api_key, json.dumps({"messages": HI, "reasoning_effort": "low"}))[0] == 400:
            time.sleep(0.01)

    with pytest.raises(RunError, match="retried a refused request for 1 s"):
        play([], model=model, agent=run, rollout={"tool_timeout": 1})


def test_an_agent_is_served_on_the_address_that_the_run_names_under_any_host_name(model):
    def run(row, base_url, api_key):
        assert base_url.startswith("http://127.0.0.2:")
        return float(
            [post(base_url, key, "{", Host="container.test")[0] for key in ("", api_key)] == [401, 400]
        )

    assert play_one([], model=model, agent=run, rollout={"agent_host": "127.0.0.2"})[0].env_reward == 1


@pytest.mark.parametrize("host", ["0.0.0.0", "", "localhost.test"])
def test_serve_wants_a_key_before_it_listens_beyond_loopback(model, host, monkeypatch):
    monkeypatch.setenv("OFFBEAT_API_KEY", " ")
    monkeypatch.delattr("offbeat.envs.endpoint.Endpoint.serving")  # so that not even a fault can listen there
    with pytest.raises(InputError, match="needs a key"):
        serve.serve(model, {}, 0, print, host=host)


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


def test_serve_obeys_n_and_each_truncation(served):
    ask = functools.partial(asker(served[0], "any"), HI, max_tokens=8, seed=1)
    greedy = ask(temperature=0).choices[0].message.content
    for rule in ({"top_k": 1}, {"top_p": 0}, {"min_p": 1}):
        assert ask(extra_body=rule).choices[0].message.content == greedy
    whole, texts = ask(n=3, top_logprobs=2), [""] * 3
    for chunk in ask(n=3, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].delta.content
    assert texts == [one.message.content for one in whole.choices] and len({greedy, *texts}) == 4
    for token in whole.choices[0].logprobs.content:
        assert len(token.top_logprobs) == 2 and token.top_logprobs[0].logprob >= token.logprob - 1e-5


def test_serve_streams_the_same_text_in_every_api(served):
    client, given = {"base_url": served[0], "api_key": "any"}, {"model": "any", "extra_body": {"seed": 1}}
    whole = asker(**client)(HI, max_tokens=8, seed=1)
    text, read = whole.choices[0].message.content, whole.usage.prompt_tokens
    events = list(
        openai.OpenAI(**client).responses.create(input="Hi", max_output_tokens=8, stream=True, **given)
    )
    pieces, last = (
        [one.delta for one in events if one.type == "response.output_text.delta"],
        events[-1].response,
    )
    assert len(pieces) > 4 and "".join(pieces) == last.output_text == text
    assert (last.status, last.usage.input_tokens) == ("incomplete", read)
    messages = anthropic.Anthropic(**client | {"base_url": served[0].removesuffix("/v1")}).messages
    with messages.stream(messages=HI, max_tokens=8, **given) as stream:
        pieces, last = list(stream.text_stream), stream.get_final_message()
    assert len(pieces) > 4 and "".join(pieces) == text
    assert (last.stop_reason, last.usage.input_tokens) == ("max_tokens", read)
    cut = messages.create(messages=HI, max_tokens=8, stop_sequences=[stop := text[-3:]], **given)
    assert (cut.stop_reason, cut.stop_sequence, cut.content[0].text) == (
        "stop_sequence",
        stop,
        text.partition(stop)[0],
    )


def test_serve_without_a_key_refuses_web_pages_and_foreign_names(served):
    foreign = [{"Origin": "https://page.test"}, {"Origin": "null"}, {"Host": "127.0.0.1.page.test:80"}]
    assert [post(served[0], "any", "{", **headers)[0] for headers in foreign] == [403] * 3
    assert [post(served[0], "any", "{", Host=name)[0] for name in ("localhost:80", "[::1]")] == [400] * 2


def test_the_judge_speaks_to_serve_and_finds_no_verdict_in_a_random_model(served, monkeypatch):
    monkeypatch.setattr("offbeat.envs.exchanges.secrets.randbits", lambda bits: 1)  # the judge sends no seed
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
