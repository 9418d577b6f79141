"""Builds the workloads that need special prompts. They are built once, so that every side gets the same ones."""

import functools

from benchmarks.speed.case import GROUP, Case
from offbeat.config import ModelSettings
from offbeat.data import load_data
from offbeat.models import load_tokenizer

PROMPT_TOKENS = 96

# Their answers run from a word to a page, so their groups end at different times.
_MIXED = [
    "What is the capital of France?",
    "What is 7 + 5?",
    "Translate 'good morning' into Spanish.",
    "Rewrite this sentence politely: Give me the report.",
    "Name three fruits.",
    "Write a short poem about rain.",
    "A shop sells pens at $3 each. Tom buys 4 and pays with $20. How much change does he get?",
    "Explain how a bicycle's gears work.",
]


class _Gsm8k:
    """This cuts and joins GSM8K's questions into texts with a given number of tokens."""

    def __init__(self, base: Case) -> None:
        config = base.config()
        self.unused = (problem.prompt for problem in load_data(config.data, config.seed).train)
        self.tokenizer = load_tokenizer(ModelSettings.of(config))
        self.encode = functools.partial(self.tokenizer.encode, add_special_tokens=False)

    def text(self, tokens: int) -> str:
        text = next(self.unused)
        while len(ids := self.encode(text)) < tokens:
            text += f" {next(self.unused)}"
        return self.tokenizer.decode(ids[:tokens])

    def chat(self, text: str) -> list[int]:
        messages = [{"role": "user", "content": text}]
        return self.encode(
            self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        )

    def prompt(self, tokens: int) -> str:
        """Return a text that has exactly this many tokens once it is in the chat template."""
        while True:  # A cut can merge with the template's next token, and then other questions are tried.
            text = self.text(tokens - len(self.chat("")))
            if len(self.chat(text)) == tokens:
                return text


def decoding(base: Case, rows: int, max_tokens: int) -> Case:
    gsm8k = _Gsm8k(base)
    prompt_ids = [gsm8k.chat(gsm8k.prompt(PROMPT_TOKENS)) for _ in range(rows // GROUP)]
    return base.but(prompts=rows // GROUP, max_tokens=max_tokens, prompt_ids=prompt_ids)


def system_message(base: Case) -> Case:
    gsm8k = _Gsm8k(base)
    options = {"log.kl_share": 0, "data.system_prompt": gsm8k.text(2000)}
    rows = [{"prompt": next(gsm8k.unused)} for _ in range(16)]
    return base.but(
        data=rows, prompts=16, max_tokens=32, full_length=True, reward="constant", options=options
    )


def long_prompt(base: Case) -> Case:
    return base.but(data=[{"prompt": _Gsm8k(base).prompt(4000)}], prompts=1, max_tokens=32, full_length=True)


def mixed_lengths(base: Case) -> Case:
    rows = [{"prompt": prompt} for prompt in _MIXED]
    return base.but(data=rows, prompts=len(rows), max_tokens=256, steps=3, options={"log.kl_share": 0})
