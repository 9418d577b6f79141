"""Pictures on both paths, against the model's own forward pass with pixel values."""

import functools

import pytest
import tiny
import tiny_pictures
import torch
import transformers
from tiny_pictures import PLACEHOLDER, picture

from offbeat.config import ModelSettings, SamplerSettings
from offbeat.data import encode_prompt, load_problems, render_prompt
from offbeat.inference import load_sampler
from offbeat.inference.interface import generate
from offbeat.models import load_model, load_tokenizer
from offbeat.models.processor import add_processor
from offbeat.samples import Request, TrainSample

# The first two have the same ids, and are long enough to fill blocks of the cache.
ASKED = "what is in this picture? answer in one word."
ROWS = [
    {"prompt": ASKED, "images": [picture(0)]},
    {"prompt": ASKED, "images": [picture(1)]},
    {"prompt": "is <image> like <image>?", "images": [picture(0), picture(2, (64, 128))]},
    {"prompt": "no picture", "images": []},
]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda kind: tiny_pictures.save(tmp_path_factory.mktemp(kind), kind))


def own_inputs(processor, row):
    """Ask transformers' processor for the whole prompt."""
    texts = (
        row["prompt"].split("<image>")
        if "<image>" in row["prompt"]
        else [""] * len(row["images"]) + [row["prompt"]]
    )
    parts = [part for text in texts for part in ({"type": "image"}, {"type": "text", "text": text})][1:]
    messages = [{"role": "user", "content": parts}]
    text = processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return processor(text=[text], images=[row["images"]] if row["images"] else None, return_tensors="pt")


def own_logprobs(model, inputs, token_ids):
    """Run one sequence with its pixel values. A placeholder that was drawn is swapped for a twin of its embedding."""
    start, more = inputs["input_ids"].shape[1], torch.tensor([token_ids])
    inputs = {name: value for name, value in inputs.items() if name != "attention_mask"}
    inputs["input_ids"] = torch.cat([inputs["input_ids"], more.masked_fill(more == PLACEHOLDER, 0)], 1)
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.cat([inputs[name], torch.zeros_like(more)], 1)
    with model.get_input_embeddings().register_forward_pre_hook(
        lambda _, given: torch.cat([given[0][:, :start], more], 1)
    ):
        logits = model(**inputs, use_cache=False).logits[0, start - 1 : -1]
    return logits.log_softmax(-1)[range(len(token_ids)), token_ids]


@pytest.mark.parametrize(
    ("kind", "dtype", "path"),
    [(kind, dtype, "auto") for kind in tiny_pictures.KINDS for dtype in ("float32", "bfloat16")]
    + [(kind, "float32", "plain") for kind in ("idefics3", "qwen3_5")],
)
def test_logprobs_and_gradients_are_the_models_own(folder_of, kind, dtype, path):
    config = tiny.config(model=folder_of(kind), dtype=dtype, speed={"path": path}, algorithm="reinforce")
    add_processor(tokenizer := load_tokenizer(ModelSettings.of(config)), ModelSettings.of(config), "row 1")
    model = load_model(ModelSettings.of(config), tokenizer)
    learner, engine = tiny.Learner(model, config), load_sampler(model, SamplerSettings.of(config))
    assert engine.tuned == learner.tune() == (path == "auto" and kind != "gemma3")
    seen, tower = [], model.vision._run_tower
    model.vision._run_tower = lambda one: seen.append(one) or tower(one)
    if engine.tuned:
        engine.scheduler.max_prefill = 13  # so that steps end inside pictures

    problems = load_problems(ROWS, config.data, "train")
    requests = [
        Request(encode_prompt(p, tokenizer, config.data), [0, 1], 6, 1.0, images=p.images) for p in problems
    ]
    inputs = [own_inputs(tokenizer.processor.own, row) for row in ROWS]
    assert [request.prompt_ids for request in requests] == [one["input_ids"][0].tolist() for one in inputs]
    assert requests[0].prompt_ids == requests[1].prompt_ids
    drawn = [(index, s) for index, group in enumerate(generate(engine, requests)) for s in group]
    completions = [(index, s.token_ids) for index, s in drawn] + [(i, [5, PLACEHOLDER, 6]) for i in (0, 1, 3)]
    samples = [
        TrainSample(requests[i].prompt_ids, ids, None, 1.0, weight=0.1, images=requests[i].images)
        for i, ids in completions
    ]
    update = learner.accumulate(samples)
    assert len(seen) == 3

    plain = transformers.AutoModelForImageTextToText.from_pretrained(
        config.model, attn_implementation="eager"
    )
    expected = [own_logprobs(plain, inputs[index], ids) for index, ids in completions]
    (-0.1 * torch.cat(expected).sum()).backward()
    tolerance = 1e-4 if dtype == "float32" else 0.03

    def gap(found, wanted):
        return (torch.tensor([x for one in found for x in one]) - torch.cat(wanted).detach()).abs().mean()

    assert gap([s.logprobs for _, s in drawn], expected[: len(drawn)]) < tolerance
    assert gap(update.logprobs, expected) < tolerance
    assert gap(update.logprobs[-3:-2], expected[-2:-1]) > 0.05  # another picture would have shown
    ours = torch.cat([weight.grad.flatten() for weight in learner.policy.parameters.values()])
    theirs = torch.cat([plain.get_parameter(name).grad.flatten() for name in learner.policy.parameters])
    assert (ours - theirs).norm() < 2 * tolerance * theirs.norm()


def test_mistral_s_grid_of_tokens_is_written_line_by_line(folder_of):
    config = tiny.config(model=folder_of("mistral3"))
    add_processor(tokenizer := load_tokenizer(ModelSettings.of(config)), ModelSettings.of(config), "row 1")
    (problem,) = load_problems(ROWS[:1], config.data, "train")  # shrunk to 24 by 16 pixels, with 8 to a token
    grid = "[IMG][IMG][IMG][IMG_BREAK][IMG][IMG][IMG][IMG_END]"
    assert render_prompt(problem, tokenizer, config.data) == f"user:{grid}{ASKED}</s>assistant:"
