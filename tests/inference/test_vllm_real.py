"""The real vLLM, on a GPU if there is one, against transformers' own forward pass. Run `make test-vllm`."""

import contextlib
import gc
import importlib.util
import itertools
import logging
import os
import socket
import subprocess
import sys
import time
import weakref

import psutil
import pytest
import tiny
import torch
from agents_support import add, call, chat_tokenizer
from runs_support import train

import offbeat
from offbeat.config import ModelSettings, SamplerSettings
from offbeat.errors import InputError, RunError
from offbeat.inference import generate
from offbeat.inference.vllm import VllmEngine
from offbeat.samples import Request

pytestmark = pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs make test-vllm")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPE = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32}  # vLLM has no smaller heads
ROLLOUT = {"engine": "vllm", "cache_gib": 0.02, "temperature": 0.7}
GAP = {"float32": 1e-4 if DEVICE == "cpu" else 1e-2, "bfloat16": 0.1}  # a GPU's attention may use TF32
LONG = [3 + i % 31 for i in range(300)]  # several of vLLM's blocks
REQUESTS = [Request([4, 5, 6], [1, 2, 2**63 - 1], 12, 0.7), Request(LONG, [3, 4], 6, 1.3)]


@pytest.fixture(scope="module", autouse=True)
def _numba_does_not_trip_the_cpu_build():
    """As it starts, 0.32.0 calls `vars` on every global, and llvmlite's proxy answers with a function."""
    from llvmlite.binding import ffi

    ffi.lib._fntab["__dict__"] = {}


def started(folder, model, dtype="float32", cache_gib=0.02, **options):
    for part in (model, tiny.tokenizer()):
        part.save_pretrained(folder)
    config = tiny.config(model=str(folder), device=DEVICE, dtype=dtype, rollout={"cache_gib": cache_gib})
    return contextlib.closing(VllmEngine(ModelSettings.of(config), SamplerSettings.of(config), **options))


def weights_of(model):
    return [(name, weight.detach()) for name, weight in model.named_parameters()]


def changed(model):
    """Move every weight, far enough that any which stayed behind would show."""
    draws = torch.Generator().manual_seed(1)
    for _, weight in weights_of(model):
        weight += 0.05 * torch.randn(weight.shape, generator=draws)
    return model


@torch.no_grad()
def gap(model, requests, groups):
    gaps = [
        tiny.reference_logprobs(model, r.prompt_ids, s.token_ids, r.temperature or 1)
        - torch.tensor(s.logprobs)
        for r, group in zip(requests, groups, strict=True)
        for s in group
    ]
    return float(torch.cat(gaps).abs().mean())


def until_finished(engine, key):
    for _ in range(200):
        if key in (finished := engine.step()):
            return finished
    raise AssertionError(f"request {key} never finished")


def endless():
    """Its end token is never the likeliest, so a greedy answer goes on and on."""
    model = tiny.model(**SHAPE)
    model.lm_head.weight.data[tiny.END] = 0
    return model


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def shared(cls, tmp_path_factory):
        with started(tmp_path_factory.mktemp("model"), endless()) as engine:
            yield engine

    @pytest.fixture
    def engine(self, shared):
        shared.load_weights(weights_of(endless()))
        yield shared
        assert not shared.core.has_unfinished_requests()

    @pytest.fixture
    def cached(self, engine, monkeypatch):
        """Lists how many prompt tokens each of vLLM's outputs found in the cache."""
        counts, step = [], engine.core.step

        def noting():
            outputs = step()
            counts.extend(output.num_cached_tokens for output in outputs)
            return outputs

        monkeypatch.setattr(engine.core, "step", noting)
        return counts

    def test_greedy_tokens_are_those_of_generate(self, engine):
        ((found,),) = generate(engine, [Request([4, 5, 6], [0], 20, 0.0)])
        expected = endless().generate(torch.tensor([[4, 5, 6]]), max_new_tokens=20, do_sample=False)
        assert found.token_ids == expected[0, 3:].tolist() and found.truncated

    def test_a_seed_fixes_a_completion_and_an_end_token_ends_it(self, engine, monkeypatch):
        counts = []
        monkeypatch.setattr(engine, "on_tokens", counts.append)
        (group,) = generate(engine, [Request([4, 5], list(range(24)), 30, 2.0)])
        assert sum(counts) == sum(len(one.token_ids) for one in group)
        assert {one.truncated for one in group} == {True, False}
        assert all(one.truncated == (one.token_ids[-1] != tiny.END) for one in group)
        assert all(tiny.END not in one.token_ids[:-1] for one in group)
        assert len({tuple(one.token_ids) for one in group}) > 20
        assert generate(engine, [Request([4, 5], [7], 30, 2.0)])[0][0].token_ids == group[7].token_ids

    def test_a_short_request_overtakes_a_long_one_which_can_be_watched(self, engine):
        long, short = Request([4, 5, 6], [0], 40, 0.0), Request([7, 8], [0, 1], 2, 0.0)
        engine.add(0, long)
        assert engine.drawn(0) == [] and [engine.step() for _ in range(5)] == [{}] * 5
        engine.add(1, short)
        engine.sleep()  # as when another step's batch is complete
        first = until_finished(engine, 1)
        so_far = engine.drawn(0)
        (last,) = until_finished(engine, 0)[0]
        assert list(first) == [1] and 5 <= len(so_far) < 10 and last.token_ids[: len(so_far)] == so_far
        assert gap(endless(), [long, short], [[last], first[1]]) < GAP["float32"]

    def test_an_aborted_request_frees_its_cache_and_never_returns(self, engine):
        engine.add(0, Request(LONG, [0, 1], 3, 0.0))
        engine.step()
        engine.add(1, Request([4], [0], 3, 0.0))  # it has not begun
        engine.abort(0), engine.abort(1), engine.abort(99)
        assert engine.core.reset_prefix_cache(), "it refuses while a block is in use"
        engine.add(0, Request([5], [0], 9, 0.0))
        assert [[len(s.token_ids) for s in group] for group in until_finished(engine, 0).values()] == [[9]]
        assert engine.step() == {}

    def test_any_number_of_stop_texts_end_a_completion_and_stay_in_it(self, engine):
        ((free,),) = generate(engine, [Request([4, 5, 6], [0], 20, 0.0)])
        decode = tiny.tokenizer().decode
        stop = (*(f"#{i}" for i in range(9)), decode(free.token_ids[6:8]))
        length = next(n for n in range(20) if stop[-1] in decode(free.token_ids[:n]))
        ((cut,),) = generate(engine, [Request([4, 5, 6], [0], 20, 0.0, stop)])
        assert cut.token_ids == free.token_ids[:length] and not cut.truncated

    @pytest.mark.parametrize("offloads", [False, True])
    def test_a_turn_reuses_the_last_until_a_sleep_or_new_weights(self, engine, cached, monkeypatch, offloads):
        monkeypatch.setattr(engine, "_offloads", offloads)  # a CPU pauses and wakes too, but frees nothing
        ((first,),) = generate(engine, [Request(LONG[:250], [0], 20, 0.0)])
        turn, newer = [Request([*LONG[:250], *first.token_ids, 5, 6], [0], 4, 0.7)], changed(endless())
        generate(engine, turn)
        assert cached[-1] >= 256, "what the first turn drew is reused too"
        engine.sleep(), engine.sleep()
        assert engine.core.is_sleeping() == offloads
        assert gap(endless(), turn, generate(engine, turn)) < GAP["float32"] and cached[-1] == 0
        engine.load_weights(weights_of(newer))
        assert gap(newer, turn, generate(engine, turn)) < GAP["float32"] and cached[-1] == 0

    def test_new_weights_reach_a_request_that_is_under_way(self, engine):
        engine.add(0, Request(LONG, [0], 8, 0.0))
        engine.step(), engine.step()
        old, newer = len(engine.drawn(0)), changed(endless())
        engine.load_weights(weights_of(newer))
        (found,) = until_finished(engine, 0)[0]
        expected = tiny.reference_logprobs(newer, LONG, found.token_ids).tolist()
        assert old and found.logprobs[old:] == pytest.approx(expected[old:], abs=10 * GAP["float32"])

    def test_a_sync_that_was_cut_short_can_be_made_again(self, engine):
        def cut_short():
            yield from weights_of(endless())[:14]
            raise ConnectionError

        with pytest.raises(ConnectionError):
            engine.load_weights(cut_short())
        engine.load_weights(weights_of(newer := changed(endless())))
        assert gap(newer, REQUESTS, generate(engine, REQUESTS)) < GAP["float32"]

    def test_a_sync_logs_nothing(self, engine, caplog, monkeypatch):
        monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
        with caplog.at_level(logging.WARNING, "vllm"):
            engine.load_weights(weights_of(endless()))
        assert not caplog.records


@pytest.mark.parametrize(
    ("kind", "dtype"), [("qwen2", "float32"), ("qwen3", "bfloat16"), ("mixtral", "float32")]
)
def test_log_probs_follow_every_sync(tmp_path, kind, dtype):
    """Qwen2 ties its output layer here, and Mixtral's experts have other names and shapes in a checkpoint."""
    model = tiny.model(kind, **SHAPE)
    with started(tmp_path, model, dtype) as engine:
        for _ in range(2):
            stale = generate(engine, REQUESTS)
            engine.load_weights(weights_of(changed(model)))
            assert gap(model, REQUESTS, generate(engine, REQUESTS)) < GAP[dtype]
            assert gap(model, REQUESTS, stale) > 3 * GAP["bfloat16"]


def test_a_weight_that_vllm_does_not_take_is_an_error(tmp_path):
    model = tiny.model(**SHAPE)
    with started(tmp_path, model) as engine:
        with pytest.raises(RunError, match=r"vLLM refused model\.other\.weight"):
            engine.load_weights([("model.other.weight", torch.ones(2)), *weights_of(model)])
        del engine._skeleton.model.norm  # as if vLLM alone had this layer
        with pytest.raises(RunError, match=r"did not take new values for model\.norm\.weight\."):
            engine.load_weights(pair for pair in weights_of(model) if pair[0] != "model.norm.weight")


def test_a_context_that_vllm_shortened_is_not_overrun_and_closing_frees_the_model(tmp_path):
    with started(tmp_path, tiny.model(**SHAPE), cache_gib=6e-4) as engine:
        room = engine.core.model_config.max_model_len
        assert room < 1024
        with pytest.raises(InputError, match=rf"{room + 1} tokens, but vLLM has room for {room}.*cache_gib"):
            engine.add(0, Request([4] * (room - 3), [0], 4, 0.0))
        ((whole,),) = generate(engine, [Request([4] * (room - 4), [0], 4, 0.0)])
        assert len(whole.token_ids) == 4
        (model,) = engine.core.apply_model(weakref.ref)
    assert model() is None and not gc.get_freeze_count() and not torch.distributed.is_initialized()


def test_a_model_that_vllm_cannot_run_gets_a_message(tmp_path):
    with pytest.raises(InputError, match=r"vLLM cannot start with the model .*rollout\.engine=offbeat"):
        started(tmp_path, tiny.model(**SHAPE), tensor_parallel=3)


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs a second GPU")
def test_two_ranks_share_a_model_and_end_with_the_engine(tmp_path):
    model, before = tiny.model("qwen2", **SHAPE), set(psutil.Process().children())
    with started(tmp_path, model, tensor_parallel=2) as engine:
        ranks = [p for p in set(psutil.Process().children()) - before if "VLLM" in " ".join(p.cmdline())]
        engine.load_weights(weights_of(changed(model)))
        assert gap(model, REQUESTS, generate(engine, REQUESTS)) < GAP["float32"]
    assert len(ranks) == 2 and not psutil.wait_procs(ranks, timeout=20)[1]


@pytest.fixture
def settings(settings, tmp_path):
    settings["rollout"] |= ROLLOUT
    return settings | {"model": tiny.save(tmp_path / "model", **SHAPE), "device": DEVICE}


def assert_learned_without_a_gap(run):
    assert all(row["sampler_gap"] < GAP["float32"] for row in run.metrics) and run.metrics[-1]["kl"] > 1e-3
    assert not gc.get_freeze_count(), "vLLM was not shut down"


@pytest.mark.parametrize("lora", [None, {"rank": 2, "targets": ["q_proj", "down_proj"]}])
def test_a_run_and_then_its_evaluation_in_one_process(settings, lora):
    run = train(settings, lora=lora, data={"holdout": 0.2}, optim={"lr": 1e-2 if lora else 1e-3})
    assert_learned_without_a_gap(run)
    assert offbeat.evaluate(run)["eval/holdout/reward"] == run.evals[-1]["eval/holdout/reward"]
    assert not gc.get_freeze_count()


def test_answers_go_on_under_new_weights(settings):
    settings["rollout"] |= {"group_size": 2, "max_tokens": 30, "stop": ["a", "b"]}
    run = train(settings, schedule={"max_staleness": 2}, steps=5, log={"kl_share": 1})
    lines = list(run.rollouts())
    assert len(lines) == 30 and any("versions" in line for line in lines)
    gaps = [row["sampler_gap"] for row in run.metrics if row["staleness"] and "sampler_gap" in row]
    assert gaps and max(gaps) < GAP["float32"]
    assert not any(set(line["completion"][:-1]) & {"a", "b"} for line in lines)


def calls_twice(completions):
    return [float(sum(message["role"] == "tool" for message in messages) > 1) for messages in completions]


def test_episodes_of_several_turns_train_on_what_was_sampled(settings, tmp_path):
    tokenizer = chat_tokenizer(words=[call(a=a, b=1) for a in range(24)])
    model = tiny.model(
        vocab_size=len(tokenizer), max_position_embeddings=2048, initializer_range=0.03, **SHAPE
    )
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "caller")
    rollout = {"prompts": 2, "group_size": 4, "max_tokens": 600, "turn_tokens": 40, "max_turns": 4}
    run = train(settings, model=str(tmp_path / "caller"), tools=[add], reward=calls_twice, rollout=rollout)
    assert_learned_without_a_gap(run)
    rows = list(run.rollouts())
    assert max(row["turns"] for row in rows) > 2
    for row in rows:
        runs = itertools.groupby(zip(row["token_ids"], row["loss_mask"], strict=True), lambda pair: pair[1])
        texts = [(own, tokenizer.decode([token for token, _ in run])) for own, run in runs]
        assert sum(own for own, _ in texts) == row["turns"]
        assert all(text.endswith("<|im_start|>assistant\n") for own, text in texts[:-1] if not own)
        assert not any('"arguments"' in text for own, text in texts if not own)


def test_truncated_sampling_records_the_candidates(settings):
    run = train(
        settings, steps=1, rollout={"engine": "vllm", "top_k": 5, "top_p": 0.7}, **{"log.kl_share": 1}
    )
    assert run.metrics[0]["sampler_gap"] < 1e-4
    assert {len(kept) for row in run.rollouts() for kept in row["candidates"]} <= {1, 2, 3, 4}


@pytest.mark.parametrize("rollout", [{"temperature": 0.7}, {"top_k": 5, "top_p": 0.7}])
def test_the_likeliest_tokens_are_recorded_so_that_centering_changes_nothing_on_policy(
    settings, tmp_path, rollout
):
    settings |= {"steps": 1, "rollout": settings["rollout"] | rollout | {"engine": "vllm"}}
    centred = train(settings, algorithm={"name": "reinforce", "score_centering": 3})
    assert max(len(top) for row in centred.rollouts() for top in row["likeliest"]) == 3
    plain = train(
        settings,
        algorithm="reinforce",
        output=str(tmp_path / "plain"),
        **{"data.rollouts": str(centred.path)},
    )
    assert centred.metrics[0]["loss"] == pytest.approx(plain.metrics[0]["loss"], abs=1e-4)
    assert centred.metrics[0]["grad_norm"] == pytest.approx(plain.metrics[0]["grad_norm"], rel=1e-4)


@contextlib.contextmanager
def vllm_server(model, log):
    """Starts vLLM's own server on this machine's loopback, and gives its address."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    # The first line is that of `_numba_does_not_trip_the_cpu_build`.
    # The second is what `vllm serve` runs, which that build cannot, since its package has another name.
    code = "from llvmlite.binding import ffi; ffi.lib._fntab['__dict__'] = {}\n"
    code += "from vllm.entrypoints.launchers.api_server.entry import main; main()"
    options = f"--host 127.0.0.1 --port {port} --served-model-name big --dtype float32 --enforce-eager"
    options += " --max-model-len 256 --kv-cache-memory-bytes 20000000 --gpu-memory-utilization 0.1"
    command = [sys.executable, "-c", code, "--model", model, *options.split()]
    environment = os.environ | {"VLLM_API_KEY": "a-key-for-this-test", "HF_HUB_OFFLINE": "1"}
    with log.open("w") as output:
        server = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=environment)
    try:
        while "startup complete" not in log.read_text():
            assert server.poll() is None, log.read_text()[-4000:]
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        for process in [*server.children(recursive=True), server] if server.poll() is None else []:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        server.wait()


def test_a_served_teacher_scores_as_its_own_forward_pass_does(settings, tmp_path, monkeypatch):
    teacher, model = tiny.save(tmp_path / "teacher", "qwen3", **SHAPE), tiny.model("qwen3", **SHAPE)
    settings |= {"algorithm": "distill", "steps": 2}
    settings["rollout"] = settings["rollout"] | {"engine": "offbeat", "temperature": 1}
    with vllm_server(teacher, tmp_path / "server.log") as url:
        settings["teacher"] = {"model": teacher, "base_url": url}
        with pytest.raises(InputError, match="answered 401"):
            train(settings)
        monkeypatch.setenv("VLLM_API_KEY", "a-key-for-this-test")
        run = train(settings)
    for row in run.rollouts():
        expected = tiny.reference_logprobs(model, row["prompt_ids"], row["token_ids"]).tolist()
        assert row["teacher_logprobs"] == pytest.approx(expected, abs=10 * GAP["float32"])
    assert all(row["teacher_kl"] > 0 and row["grad_norm"] > 0 for row in run.metrics)


def test_a_real_model_in_bfloat16(settings):
    settings |= {"model": tiny.SMOL, "dtype": "bfloat16", "steps": 2, "optim": {"lr": 1e-4}}
    run = train(settings, rollout={"cache_gib": 0.2, "temperature": 1.5}, checkpoint={"every": 0})
    assert run.metrics[-1]["kl"] > 0.05, "the weights must move for the gap to show anything"
    assert all(row["sampler_gap"] < 0.1 for row in run.metrics)


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs a second GPU")
def test_a_ray_sampler_spans_two_learners_devices(settings):
    cluster = {"samplers": 1, "learners": 2, "tensor_parallel": 2, "colocate": True}
    assert_learned_without_a_gap(train(settings, cluster=cluster))
