"""Models and engines for episodes of several turns."""

import json
import string

import tiny
import transformers
from tokenizers import Tokenizer, decoders, models

from offbeat.config import load_config
from offbeat.envs.runner import RolloutRunner
from offbeat.inputs.reading import open_inputs
from offbeat.methods import PolicyGradient
from offbeat.samples import Sample

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
END = "<|im_end|>"


def call(name="add", **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def chat_tokenizer(template=CHATML, words=(), special=(), end=END):
    """Each character is a token. So is each of `words`, which only a model can draw."""
    vocabulary = ["<unk>", "<|im_start|>", end, *special, *string.printable[:95], "\n", *words]
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(vocabulary)}, [], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    core.add_special_tokens(["<|im_start|>", *special])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=end, chat_template=template)


def save_caller(folder):
    """A random model, a fifth of whose tokens are whole calls of `add`, so that it really uses the tool."""
    tokenizer = chat_tokenizer(words=[call(a=a, b=1) for a in range(24)])
    tiny.model(vocab_size=len(tokenizer), max_position_embeddings=4096).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


class Scripted:
    """An engine whose turns are written in advance: as text, as ids, or as a function of the request."""

    def __init__(self, tokenizer, turns):
        self.tokenizer, self.turns, self.requests, self.done = tokenizer, turns, [], {}

    def add(self, key, request):
        self.requests.append(request)
        text = self.tokenizer.decode(request.prompt_ids)
        turn = min(text.count("<|im_start|>assistant") - 1, len(self.turns) - 1)
        ids = self.turns[turn](request) if callable(self.turns[turn]) else self.turns[turn]
        ids = self.tokenizer.encode(ids, add_special_tokens=False) if isinstance(ids, str) else ids
        kept = ids[: request.max_tokens]
        self.done[key] = [Sample(kept, [-0.5] * len(kept), truncated=len(kept) < len(ids))]

    def step(self):
        done, self.done = self.done, {}
        return done

    def drawn(self, key):
        return []


def play(turns, model=tiny.SMOL, step=0, **settings):
    """Sample one batch from scripted turns. Return it with the engine."""
    base = {"model": model, "rollout": {"prompts": 1, "group_size": 1}, "reward": "exact"}
    config, batches = load_config(base, {"data.train": [{"prompt": "Hi", "answer": "3"}]}, settings), []
    with open_inputs(config) as inputs:
        engine = Scripted(inputs.renderer.tokenizer, turns)
        RolloutRunner({"policy": engine}, inputs.scorer).run(
            PolicyGradient(inputs).fill(range(step, step + 1), 0, {}, batches.append)
        )
    return batches[0], engine


def play_one(turns, **settings):
    batch, engine = play(turns, **settings)
    return batch.groups[0].trajectories[0], engine
