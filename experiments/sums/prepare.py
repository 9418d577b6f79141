"""Make the laptop study's task and model: `python experiments/sums/prepare.py runs/sums`.

The task is to add five numbers from 1 to 19. A third of the pre-training text works through the running sums, as in
`3+14+7+9+12=17 24 33 45`, and the rest guesses, as in `3+14+7+9+12=47`. So the model can do what pays but seldom
does, which is what reinforcement learning needs.
"""

import itertools
import json
import random
import sys
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

VOCABULARY = ["</s>", *"0123456789+= "]
END, IGNORED = 0, -100
STEPS, BATCH, LEARNING_RATE = 2000, 64, 5e-3
WORKED_SHARE, GUESS_ERROR = 1 / 3, 5
SIZES = {"eval": 256, "train": 8192}

Numbers = tuple[int, ...]


def draw_numbers(draws: random.Random) -> Numbers:
    return tuple(draws.randint(1, 19) for _ in range(5))


def question(numbers: Numbers) -> str:
    return "+".join(map(str, numbers)) + "="


def answer(numbers: Numbers, draws: random.Random) -> str:
    if draws.random() < WORKED_SHARE:
        return " ".join(map(str, list(itertools.accumulate(numbers))[1:]))
    return str(sum(numbers) + draws.randint(-GUESS_ERROR, GUESS_ERROR))


def make_tokenizer() -> transformers.PreTrainedTokenizerFast:
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(VOCABULARY)}, []))
    core.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", pad_token="</s>")


def make_model() -> transformers.LlamaForCausalLM:
    shape = transformers.LlamaConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=48,
        intermediate_size=128,
        num_hidden_layers=4,
        num_attention_heads=4,
        max_position_embeddings=64,
        rope_parameters={"rope_type": "default", "rope_theta": 100.0},  # the texts are 30 tokens long
        initializer_range=0.08,
        bos_token_id=None,
        eos_token_id=END,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(shape)


def batch(draws: random.Random, held_out: set[Numbers]) -> dict[str, torch.Tensor]:
    """Only answers are learned; the questions are random."""
    inputs, labels = [], []
    while len(inputs) < BATCH:
        if (numbers := draw_numbers(draws)) not in held_out:
            asked, said = (
                [*map(VOCABULARY.index, text)] for text in (question(numbers), answer(numbers, draws))
            )
            inputs.append(torch.tensor([*asked, *said, END]))
            labels.append(torch.tensor([IGNORED] * len(asked) + [*said, END]))
    pad = torch.nn.utils.rnn.pad_sequence
    return {"input_ids": pad(inputs, True, END), "labels": pad(labels, True, IGNORED)}


def pretrain(model: transformers.LlamaForCausalLM, draws: random.Random, held_out: set[Numbers]) -> None:
    optimiser = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), fused=True)
    rate = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, LEARNING_RATE, STEPS, pct_start=0.1, cycle_momentum=False
    )
    for step in range(1, STEPS + 1):
        loss = model(**batch(draws, held_out), use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        rate.step()
        if step % 200 == 0:
            print(f"pre-training step {step}/{STEPS}: loss {loss.item():.3f}", file=sys.stderr)


def prepare(folder: Path) -> None:
    draws = random.Random(0)
    problems: dict[Numbers, None] = {}
    while len(problems) < sum(SIZES.values()):
        problems[draw_numbers(draws)] = None
    folder.mkdir(parents=True, exist_ok=True)
    remaining = iter(problems)
    for name, size in SIZES.items():
        rows = ({"prompt": question(n), "answer": str(sum(n))} for n in itertools.islice(remaining, size))
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    model, draft = make_model(), folder / "model.partial"
    pretrain(model, draws, held_out=set(problems))
    model.save_pretrained(draft)
    make_tokenizer().save_pretrained(draft)
    draft.rename(folder / "model")
    print(f"{folder / 'model'} has {model.num_parameters():,} parameters.", file=sys.stderr)


if __name__ == "__main__":
    if not Path(sys.argv[1], "model").exists():
        prepare(Path(sys.argv[1]))
