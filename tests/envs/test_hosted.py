"""`api`, against a server on this machine."""

import base64
import http.server
import json
import re
import threading
from pathlib import Path

import openai
import pytest
from agents_support import add, save_caller
from PIL import Image
from runs_support import train

import offbeat
from offbeat.cli.parsing import run_command
from offbeat.commands.sample import sample
from offbeat.config import load_config
from offbeat.data import write_rows
from offbeat.errors import InputError, RunError
from offbeat.runs.files import read_lines

KEY = "sk-Zq7Xw9secret41"
ROWS = [{"question": f"what is {n} + 1?", "answer": str(n + 1)} for n in range(4)]


def adder(body):
    """Calls `add` if it can, and repeats the result. It is wrong on 3 + 1."""
    last = body["messages"][-1]
    if last["role"] == "tool":
        assert last["tool_call_id"] == body["messages"][-2]["tool_calls"][0]["id"]
        return {"content": last["content"]}
    a = int(re.search(r"is (\d)", str(last["content"]))[1])
    if "tools" not in body:
        return {"content": str(a + 1 + (a == 3))}
    function = {"name": "add", "arguments": "{broken" if a == 3 else json.dumps({"a": a, "b": 1})}
    return {"content": None, "tool_calls": [{"id": "c1", "type": "function", "function": function}]}


@pytest.fixture
def server(monkeypatch, tmp_path):
    """Its `reply` gives a message for a request, or a status and a text."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            host.heard.append(body)
            reply = host.reply(body) if self.headers["Authorization"] == f"Bearer {KEY}" else (401, "No key")
            whole = {
                "choices": [{"message": reply, "finish_reason": "stop"}],
                "usage": {"completion_tokens": 5},
            }
            status, text = reply if isinstance(reply, tuple) else (200, json.dumps(whole))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    monkeypatch.setenv("MY_KEY", KEY)
    monkeypatch.chdir(tmp_path)
    write_rows(ROWS, Path("rows.jsonl"))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host:
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        host.reply, host.heard = adder, []
        host.api = {
            "base_url": f"http://127.0.0.1:{host.server_port}/v1",
            "model": "big",
            "key_env": "MY_KEY",
        }
        yield host
        host.shutdown()


def evaluate(server, **more):
    settings = {"api": server.api, "data.eval.set": "rows.jsonl", "reward": "exact", "output": "out"}
    return offbeat.evaluate(None, **settings | more), list(read_lines(Path("out/set.jsonl")))


@pytest.mark.usefixtures("fakes")
def test_a_hosted_model_is_scored_on_a_runs_set_tools_and_reward(server, settings, tmp_path, capsys):
    save_caller(tmp_path / "caller")
    Path("tools.py").write_text("from agents_support import add")
    data = {"train": settings["data"]["train"], "eval": {"set": "rows.jsonl"}, "system_prompt": "Be brief."}
    more = {"model": "caller", "tools": ["tools.py:add"], "reward": "exact", "data": data}
    run = train(settings | more, steps=1, rollout={"max_tokens": 60, "prompts": 1, "group_size": 2})
    Path("caller").rename("gone")
    run_command(["eval", str(run.path), f"api={json.dumps(server.api)}", "output=out", "--json"])
    metrics, answers = json.loads(capsys.readouterr().out), list(read_lines(Path("out/set.jsonl")))
    assert [metrics[f"eval/set/{key}"] for key in ("accuracy", "turns", "tools/errors")] == [0.75, 2, 0.25]
    assert [one["role"] for one in answers[0]["messages"]] == ["assistant", "tool", "assistant"]
    assert "not a JSON object" in answers[3]["completion"] and answers[0]["row"] == ROWS[0]
    first = server.heard[0]
    assert (first["model"], first["temperature"], first["max_completion_tokens"]) == ("big", 0, 60)
    assert first["messages"][0]["content"] == "Be brief." and first["tools"][0]["function"]["name"] == "add"
    assert max(x["max_completion_tokens"] for x in server.heard if len(x["messages"]) > 2) == 60 - 5 - 1
    run_command(["show", "out", "--wrong"])
    assert "3 of 4 right" in capsys.readouterr().out


@pytest.mark.usefixtures("fakes")
@pytest.mark.parametrize("kind", ["answer", "episode", "call"])
def test_sft_learns_what_was_sampled(server, settings, tmp_path, kind):
    save_caller(tmp_path / "caller")
    schema = {"name": "add", "parameters": {"type": "object", "properties": {}}}
    write_rows([ROWS[1] | ({"tools": [schema]} if kind == "call" else {})], Path("one.jsonl"))
    config = {
        "api": server.api,
        "data.train": "one.jsonl",
        "reward": "exact",
        "tools": [add] * (kind == "episode"),
    }
    sample(
        load_config(config, {"steps": 1, "rollout": {"prompts": 1, "group_size": 2}}), Path("taught.jsonl")
    )
    lines = list(read_lines(Path("taught.jsonl")))
    assert len(lines) == 2 and "token_ids" not in lines[0] and server.heard[0]["temperature"] == 1
    run = train(
        settings | {"model": "caller", "algorithm": "sft", "data": {"train": "taught.jsonl"}}, steps=1
    )
    line, tokenizer = (
        next(run.rollouts()),
        offbeat.models.load_tokenizer(offbeat.config.ModelSettings("caller")),
    )
    mask = line.get("loss_mask") or [1] * len(line["token_ids"])
    learnt = tokenizer.decode([token for token, own in zip(line["token_ids"], mask, strict=True) if own])
    assert ('{"name": "add", "arguments": {"a": 1, "b": 1}}' in learnt) == (kind != "answer")
    assert learnt.endswith("2<|im_end|>") == (kind != "call")
    assert ('"parameters"' in tokenizer.decode(line["prompt_ids"])) == (kind != "answer")


def test_an_agent_and_a_game_play_with_it(server):
    def agent(row, base_url, api_key):
        assert api_key != KEY
        messages = [{"role": "user", "content": row["question"]}]
        with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
            for _ in range(2):
                said = client.chat.completions.create(model="m", messages=messages).choices[0].message.content
                messages += [{"role": "assistant", "content": said}, messages[0]]
        return said

    class Game:
        def reset(self, seed):
            return "Go.", {}

        def step(self, action):
            return "what is 1 + 1?", float(action == "2"), action == "2", False, {}

    assert evaluate(server, agent=agent)[0]["eval/set/accuracy"] == 0.75
    assert {len(body["messages"]) for body in server.heard} == {1, 3}
    metrics = evaluate(server, gym=Game, reward=None, output="games")[0]
    assert (metrics["eval/set/reward"], metrics["eval/set/turns"]) == (1, 1.75)


def test_pictures_and_extra_fields_are_sent_and_no_run_is_needed(server, capsys):
    Image.new("RGB", (4, 4)).save("dot.png")
    write_rows([ROWS[0] | {"image": "dot.png"}], Path("seen.jsonl"))
    api = [f"api.{key}={value}" for key, value in server.api.items()]
    run_command(
        ["eval", *api, "api.extra_body={temperature: null, seed: 3}", "data.eval=seen.jsonl", "reward=exact"]
    )
    (body,) = server.heard
    assert "100.0%" in capsys.readouterr().out and "temperature" not in body and body["seed"] == 3
    encoded = base64.b64encode(Path("dot.png").read_bytes()).decode()
    assert body["messages"][0]["content"][0]["image_url"] == {"url": f"data:image/png;base64,{encoded}"}


def test_a_server_that_fails_gives_no_score_and_its_echo_of_the_key_is_hidden(server, caplog):
    for reply, message in {
        (401, f"Wrong token {KEY}"): "401: Wrong token",
        (400, "too long"): "every",
    }.items():
        server.reply = lambda _, reply=reply: reply
        with pytest.raises(RunError, match=message) as raised:
            evaluate(server)
        assert "Zq7" not in str(raised.value) and not Path("out").exists()
    server.reply = lambda body: (400, "too long") if "is 0" in str(body) else {"content": f"Sent {KEY}"}
    answers = evaluate(server)[1]
    assert [(x["completion"], x["truncated"]) for x in answers] == [("", True)] + [("Sent ***", False)] * 3
    assert "1 requests were refused" in caplog.text


def test_what_was_sampled_before_a_server_failed_is_kept(server, caplog):
    server.reply = lambda body: adder(body) if len(server.heard) <= 20 else (401, "No credit")
    sizes = {"steps": 4, "rollout": {"prompts": 4, "group_size": 2}, "api.concurrency": 1}
    with pytest.raises(RunError, match="No credit"):
        sample(load_config({"api": server.api, "data.train": "rows.jsonl"}, sizes), Path("taught.jsonl"))
    kept = list(read_lines(Path("taught-unfinished-1.jsonl")))
    assert [line["step"] for line in kept] == [0] * 8 + [1] * 8 and "taught-unfinished-1" in caplog.text
    assert not Path("taught.jsonl").exists()


def test_nothing_else_takes_it(server, settings):
    for start in (lambda: train(settings, api=server.api), lambda: offbeat.load("./absent", api=server.api)):
        with pytest.raises(InputError, match="only `offbeat eval`"):
            start()
    with pytest.raises(InputError, match=r"Add api\.model"):
        load_config({"api.base_url": server.api["base_url"]})
