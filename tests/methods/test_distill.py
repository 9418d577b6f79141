import contextlib
import http.server
import json
import math
import statistics
import threading
from types import SimpleNamespace

import pytest
import tiny
import torch
import transformers
from agents_support import CHATML, END, Scripted, add, call, chat_tokenizer
from runs_support import assert_same_run, train

import offbeat
from offbeat import methods
from offbeat.algorithms import Loss, Objective, Tokens
from offbeat.config import Algorithm, load_config
from offbeat.envs.runner import RolloutRunner
from offbeat.errors import InputError, RunError
from offbeat.formats.batches import from_line, to_line
from offbeat.inputs.reading import open_inputs
from offbeat.methods.distill import teacher_kl
from offbeat.report.transcripts import surprises
from offbeat.samples import TrainSample
from offbeat.trainer import launch

STOP = "<|stop|>"
OTHER = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|stop|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
P, T = torch.tensor([0.5, 0.3, 0.2]), torch.tensor([0.7, 0.2, 0.1])


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("teacher"), "qwen3")


def saved(folder, tokenizer, **changes):
    """Saves all of a model but its weights."""
    shape = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    transformers.LlamaConfig(**tiny.SHAPE | shape | changes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def ending_on(template, end):
    tokenizer = chat_tokenizer(template, special=[STOP])
    tokenizer.add_special_tokens({"eos_token": end, "extra_special_tokens": [END, STOP]})
    return tokenizer


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A student and a teacher with one vocabulary, but other templates and other end tokens."""
    folder = tmp_path_factory.mktemp("pair")
    return {
        "model": saved(folder / "student", ending_on(CHATML, END)),
        "teacher": saved(folder / "teacher", ending_on(OTHER, STOP)),
    }


def taught(turns, chances=None, **settings):
    """Plays scripted turns, and gives their trajectory with the texts that the teacher read.

    The teacher gives each token the chance that `chances` lists for it, or else a half.
    """
    base = {
        "algorithm": "distill",
        "data.train": [{"prompt": "Hi"}],
        "rollout": {"prompts": 1, "group_size": 1},
    }
    read, batches = [], []

    def logprobs(samples, role):
        read.extend(tokenizer.decode(one.prompt_ids + one.token_ids) for one in samples)
        names = (tokenizer.convert_ids_to_tokens(one.token_ids) for one in samples)
        return [[math.log((chances or {}).get(name, 0.5)) for name in row] for row in names]

    with open_inputs(load_config(base, settings)) as inputs:
        method, tokenizer = methods.build(inputs), inputs.renderer.tokenizer
        runner = RolloutRunner({"policy": Scripted(tokenizer, turns)}, inputs.scorer)
        runner.run(method.fill(range(1), 0, {}, batches.append))
    # It waits on disk both before it is scored and after, and is scored once.
    for _ in range(2):
        batches.append(from_line(json.loads(json.dumps(to_line(batches[-1]))), None))
        method.credit(batches[-1], SimpleNamespace(frozen_logprobs=logprobs))
    return batches[-1].groups[0].trajectories[0], read


def chances_of(segment):
    return [
        round(math.exp(x), 6) for x, own in zip(segment.teacher_logprobs, segment.mask, strict=True) if own
    ]


@pytest.mark.parametrize("sampler", [P, torch.tensor([0.45, 0.33, 0.22])], ids=["fresh", "stale"])
def test_the_expected_gradient_is_that_of_the_reverse_kl(sampler):
    preset, logits = Objective(Algorithm.parse("distill")).loss, P.log().requires_grad_()
    none = torch.zeros(3)
    tokens = Tokens(logits.log_softmax(0), sampler.log(), none, sampler, none, teacher=T.log())
    Loss(preset.importance, preset.mask, teacher_weight=1.0)(tokens)[0].backward()
    assert logits.grad.tolist() == pytest.approx([-0.2143, 0.0940, 0.1202], abs=1e-4)


def test_the_kl_is_estimated_from_stale_tokens_too():
    drawn = [0] * 6 + [1] * 3 + [2]
    old, teacher, now = (x.log()[drawn].tolist() for x in (torch.tensor([0.6, 0.3, 0.1]), T, P))
    found = teacher_kl([(TrainSample([0], drawn, old, teacher_logprobs=teacher), now)])
    assert found == pytest.approx(float((P * (P / T).log()).sum()), abs=1e-6)


@pytest.mark.parametrize(("dtype", "gap"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_the_learner_adds_a_frozen_teachers_advantage_to_the_given_one(dtype, gap):
    learner, theirs = tiny.learner(dtype=dtype), tiny.model("qwen3")
    learner.add_frozen("teacher", tiny.wrapped(tiny.model("qwen3"), trainable=False, dtype=dtype))
    ids = [5, 6, 7], [8, 9, 2]
    [found] = learner.frozen_logprobs([TrainSample(*ids, temperature=0.7)], "teacher")
    assert learner.frozen["teacher"].policy.tuned
    assert found == pytest.approx(tiny.reference_logprobs(theirs, *ids, 0.7).tolist(), abs=gap)

    [now] = learner.logprobs([TrainSample(*ids)])
    by_hand = [0.25 + 2 * (t - p) for t, p in zip(found, now, strict=True)]
    untaught = TrainSample([5], [9, 9], advantage=1.0)
    learner.forward_backward([TrainSample(*ids, advantage=by_hand), untaught], Loss())
    expected = learner.optim_step(0).grad_norm
    sample = TrainSample(*ids, advantage=0.25, teacher_logprobs=found)
    learner.forward_backward([sample, untaught], Loss(teacher_weight=2.0))
    assert learner.optim_step(0).grad_norm == pytest.approx(expected, rel=gap)


def test_a_student_nears_its_teacher_with_no_gold_and_no_group_and_the_report_shows_how(settings, teacher):
    settings |= {"data": {"train": [{"prompt": f"what is {n}?"} for n in range(8)]}, "reward": None}
    settings |= {"rollout": {"prompts": 32, "group_size": 1, "max_tokens": 3}, "optim": {"lr": 5e-3}}
    run = offbeat.train(
        settings, algorithm="distill", teacher=teacher, steps=16, schedule={"max_staleness": 1}
    )
    kls = [row["teacher_kl"] for row in run.metrics]
    assert statistics.fmean(kls[-4:]) < 0.7 * statistics.fmean(kls[:4])
    assert max(row["staleness"] for row in run.metrics) == 1
    line = next(run.rollouts(0))
    expected = tiny.reference_logprobs(tiny.model("qwen3"), line["prompt_ids"], line["token_ids"]).tolist()
    assert line["teacher_logprobs"] == pytest.approx(expected, abs=1e-4)
    assert line["token_texts"] == [tiny.VOCABULARY[token] for token in line["token_ids"]]
    assert f'title="{-expected[0]:.2f}">' in (run.path / "report.html").read_text()


def test_a_run_teaches_adapters_beside_rewards_on_stale_reused_groups_and_resumes(settings, tmp_path):
    taught_by = train(settings, steps=1, lora={"rank": 2}, output=tmp_path / "teacher")
    settings |= {"teacher": taught_by, "lora": {"rank": 2}, "schedule": {"sync_offset": 1, "reuse": 3}}
    whole = train(settings, output=tmp_path / "whole")
    assert [row["updates"] for row in whole.metrics] == [3, 3, 3]

    def stop(metrics):
        raise RunError("stopped")

    with pytest.raises(RunError, match="stopped"):
        offbeat.train(settings, callbacks=[SimpleNamespace(on_step=stop)])
    assert_same_run(launch.resume(settings["output"]), whole)


def test_a_model_has_nothing_to_teach_itself_at_any_temperature(settings):
    settings["rollout"]["temperature"] = 0.6
    [row] = train(settings, algorithm="distill", teacher=settings["model"], steps=1).metrics
    assert abs(row["teacher_kl"]) < 1e-5 and row["grad_norm"] < 1e-4


def test_the_teacher_reads_its_own_template_and_stopping_earns_its_own_end_token(pair):
    one, read = taught([f"ok{END}"], {STOP: 0.95, END: 1e-9}, **pair)
    assert read == [f"[user]Hi{STOP}[assistant]ok{STOP}"]
    assert chances_of(one.first) == [0.5, 0.5, 0.95]


def test_the_teachers_end_token_earns_nothing_where_it_does_not_stop_the_student(pair):
    one, _ = taught([f"o{STOP}k"], {STOP: 0.95, END: 1e-9}, **pair)
    assert chances_of(one.first) == [0.5, 0, 0.5]


def test_stopping_earns_the_chance_of_all_end_tokens_under_one_template_too(tmp_path):
    tokenizer = ending_on(
        CHATML, STOP
    )  # as a base model's, which a chat model's teaching must not keep from stopping
    model = saved(tmp_path, tokenizer)
    one, _ = taught([f"k{STOP}"], {STOP: 0.01, END: 0.8}, model=model, teacher=model)
    assert chances_of(one.first) == [0.5, 0.81]


def test_an_episode_is_retold_with_the_very_tokens_that_were_sampled(pair):
    odd = call(a=1, b=2).replace(": ", ":  ")  # which no template would write
    one, [read] = taught([odd + END, f"3{END}"], {STOP: 0.95}, **pair, tools=[add])
    assert f"[user]Hi{STOP}[assistant]{odd}{STOP}[" in read and read.endswith(f"{STOP}[assistant]3{STOP}")
    assert "<|im_" not in read and chances_of(one.first) == [0.5] * len(odd) + [0.95, 0.5, 0.95]


def test_each_context_of_an_agent_is_retold(pair):
    def agent(row, base_url, api_key):
        import openai

        with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
            for texts in (["a"], ["b", "given", "c"], ["a", "x", "d"]):
                messages = [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)]
                client.chat.completions.create(model="policy", messages=messages)

    one, read = taught([f"x{END}", f"y{END}"], {STOP: 0.95}, **pair, agent=agent)
    assert [text.replace(STOP, "|") for text in read] == [
        "[user]a|[assistant]x|[user]d|[assistant]y|",
        "[user]b|[assistant]given|[user]c|[assistant]y|",
    ]
    assert list(map(chances_of, one.segments)) == [[0.5, 0.95] * 2, [0.5, 0.95]]


def test_what_is_too_long_for_the_teacher_gets_no_advantage_from_it(pair, tmp_path, caplog):
    short = saved(tmp_path, ending_on(OTHER, STOP), max_position_embeddings=24)
    one, read = taught(["abcdefgh"], **pair | {"teacher": short, "rollout.max_tokens": 8})
    assert one.first.teacher_logprobs is None and not read and "too long for it" in caplog.text


def test_a_vocabulary_of_the_same_size_with_other_tokens_is_refused(tmp_path):
    model, other = (saved(tmp_path / x, chat_tokenizer(words=[x])) for x in ("cat", "dog"))
    with pytest.raises(
        InputError, match=r"in 1 places such as token \d+, 'cat'.*offbeat sample.*algorithm=sft"
    ):
        taught([], model=model, teacher=other)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"teacher": None}, "Add teacher="),
        ({"algorithm": "sft"}, "sft samples nothing"),
        ({"teacher": "./nowhere"}, "no folder ./nowhere"),
        ({"data.rendered": True}, "would read the student's template"),
        ({"data.order": "signal"}, "teach distill as much as any"),
        ({"teacher.base_url": "localhost"}, "teacher.base_url must look like"),
        ({"teacher.base_url": "http://127.0.0.1:1", "rollout.temperature": 0.5}, "only at temperature 1"),
    ],
)
def test_what_cannot_work_is_refused_before_any_weights_load(settings, pair, changes, message):
    with pytest.raises(InputError, match=message):
        launch.start(load_config(settings, pair | {"algorithm": "distill"}, changes))


def test_the_tokens_of_one_character_share_a_colour_and_a_result_has_none():
    from chat_support import byte_tokenizer, renderer_of

    renderer = renderer_of(byte_tokenizer(CHATML))
    texts = renderer.token_texts(renderer.tokenizer.encode("é a", add_special_tokens=False))
    line = {"token_texts": texts, "teacher_logprobs": [-1, -2, 0, -4], "loss_mask": [1, 1, 0, 1]}
    assert surprises(line) == [("é", 3), (" ", None), ("a", 4)]


@contextlib.contextmanager
def serving(change=lambda reply: reply, names=("big",)):
    """Answers as vLLM's server does. tests/inference/test_vllm_real.py asks the real one."""
    model = tiny.model("qwen3")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply({"data": [{"id": name, "max_model_len": 99} for name in names]})

        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            assert (asked["model"], asked["prompt_logprobs"], self.path) == ("big", 0, "/v1/completions")
            first, *ids = asked["prompt"]
            values = tiny.reference_logprobs(model, [first], ids).tolist()
            found = [
                {str(at): {"logprob": value, "rank": 1, "decoded_token": tiny.VOCABULARY[at]}}
                for at, value in zip(ids, values, strict=True)
            ]
            self.reply({"choices": [{"text": "", "prompt_logprobs": change([None, *found])}]})

        def reply(self, body):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            """The test is quiet."""

    with http.server.HTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False) as server:
        server.request_queue_size = 64
        server.server_bind()
        server.server_activate()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def test_a_server_teaches_as_the_same_model_does_here(settings, teacher, tmp_path):
    settings |= {"algorithm": "distill", "teacher": teacher, "steps": 1}
    with serving() as url:
        [served] = train(settings, **{"teacher.base_url": url}).metrics
    [here] = train(settings, output=tmp_path / "here").metrics
    for key in ("teacher_kl", "grad_norm"):
        assert served[key] == pytest.approx(here[key], rel=1e-4)


@pytest.mark.parametrize(
    ("server", "message"),
    [
        ({"change": lambda found: None}, "did not answer as vLLM does"),
        ({"change": lambda found: [None, *found]}, "scored other tokens"),
        (
            {"change": lambda found: json.loads(json.dumps(found).replace('": "6"', '": "cat"'))},
            "tokens differ",
        ),
        ({"names": ["a", "b"]}, r"several models \(a b\)"),
    ],
)
def test_a_server_that_cannot_teach_is_refused_at_the_start(settings, teacher, server, message):
    with serving(**server) as url, pytest.raises(InputError, match=message):
        train(settings, teacher={"model": teacher, "base_url": url})
