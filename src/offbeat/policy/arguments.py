"""Checks the prompts, samples and advantages that a researcher passes, and turns them into the parts' records."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from offbeat.chat.prompt_template import fill_template, template_fields
from offbeat.config import Data
from offbeat.config.fields import shown
from offbeat.data import encode_prompt
from offbeat.data.messages import as_prompt, is_empty
from offbeat.data.picture_cells import is_picture_part
from offbeat.errors import InputError
from offbeat.records import Problem
from offbeat.samples import PerToken, TrainSample


def as_list(value: Any, name: str) -> list[Any]:
    value = _plain(value)
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise InputError(f"{name} is {shown(value)}, but must be a list. Put a single one in a list.")
    return list(value)


def _plain(value: Any) -> Any:
    """Turn an array or a tensor into a list or a number."""
    return value.tolist() if hasattr(value, "tolist") else value


def _ids(value: Any, name: str, vocabulary: int) -> list[int]:
    ids = as_list(value, name)
    for one in ids:
        if not (isinstance(one, numbers.Integral) and 0 <= int(one) < vocabulary):
            raise InputError(f"{name} holds {shown(one)}, but token ids go from 0 to {vocabulary - 1}.")
    if not ids:
        raise InputError(f"{name} is empty. It needs at least one token.")
    return list(map(int, ids))


def _parts_of(message: Mapping[str, Any]) -> list[Any]:
    return content if isinstance(content := message.get("content"), list) else []


def prompt_ids(prompt: Any, name: str, tokenizer: Any, data: Data, vocabulary: int) -> list[int]:
    """Encode a text or a list of messages as training would. Token ids pass as they are."""
    prompt = _plain(prompt)
    if isinstance(prompt, list | tuple) and not any(isinstance(one, Mapping) for one in prompt):
        return _ids(prompt, name, vocabulary)
    if isinstance(prompt, list | tuple):
        parts = (part for turn in prompt if isinstance(turn, Mapping) for part in _parts_of(turn))
        if any(map(is_picture_part, parts)):
            raise InputError(
                f"{name} holds a picture, and a policy samples from text alone. Use offbeat.generate."
            )
        prompt = as_prompt(list(prompt), name)
    elif not isinstance(prompt, str):
        raise InputError(
            f"{name} is {shown(prompt)}, but must be a text, a list of messages or a list of token ids. "
            "Put a single prompt in a list."
        )
    if is_empty(prompt):
        raise InputError(f"{name} is empty. Fill it in, or leave it out.")
    if isinstance(prompt, str) and data.template:
        if len(fields := set(template_fields(data.template))) > 1:
            raise InputError(
                f"data.template takes {', '.join(sorted(fields))}, and {name} is one text. "
                "Fill it in yourself, and load the model with data={'template': None}."
            )
        prompt = fill_template(data.template, dict.fromkeys(fields, prompt))
    return encode_prompt(Problem(prompt, origin=name), tokenizer, data)


def field_of(sample: Any, key: str) -> Any:
    return _plain(sample.get(key) if isinstance(sample, Mapping) else getattr(sample, key, None))


def train_sample(sample: Any, name: str, vocabulary: int, temperature: float) -> TrainSample:
    """Read one of `Policy.sample`'s samples, or any object or dict with `prompt_ids` and `token_ids`."""
    prompt, tokens = field_of(sample, "prompt_ids"), field_of(sample, "token_ids")
    if prompt is None or tokens is None:
        hint = " Join the groups into one list of samples." * isinstance(sample, list)
        raise InputError(f"{name} is a {type(sample).__name__} with no prompt_ids and token_ids.{hint}")
    tokens = _ids(tokens, f"{name}.token_ids", vocabulary)
    given = {key: field_of(sample, key) for key in ("logprobs", "loss_mask", "candidates", "top_logprobs")}
    for key, values in given.items():
        if values is not None and len(as_list(values, f"{name}.{key}")) != len(tokens):
            raise InputError(f"{name} has {len(tokens)} tokens and {len(values)} {key}. Give one for each.")
    old, mask = given["logprobs"], given["loss_mask"]
    if mask and not any(mask):
        raise InputError(f"{name}.loss_mask leaves no token. Leave the sample out.")
    return TrainSample(
        _ids(prompt, f"{name}.prompt_ids", vocabulary),
        tokens,
        old and [_number(one, f"{name}.logprobs") for one in old],
        temperature=field_of(sample, "temperature") or temperature,
        loss_mask=mask and list(map(bool, mask)),
        candidates=given["candidates"],
        top_logprobs=given["top_logprobs"],
    )


def _number(value: Any, name: str) -> float:
    if not (isinstance(value := _plain(value), numbers.Real) and math.isfinite(value)):
        raise InputError(f"{name} holds {shown(value)}, but must hold finite numbers.")
    return float(value)


def advantages_for(samples: list[TrainSample], given: Any) -> list[PerToken]:
    """Give each sample its advantage, which is a number or one for each token. A single number serves them all."""
    given = (
        [given] * len(samples) if isinstance(_plain(given), numbers.Real) else as_list(given, "advantages")
    )
    if len(given) != len(samples):
        raise InputError(f"There are {len(samples)} samples and {len(given)} advantages. Give one for each.")
    found: list[PerToken] = []
    for index, (sample, one) in enumerate(zip(samples, map(_plain, given), strict=True)):
        name, is_list = f"advantages[{index}]", isinstance(one, list | tuple)
        if is_list and len(one) != len(sample.token_ids):
            raise InputError(
                f"{name} has {len(one)} values, and its sample has {len(sample.token_ids)} tokens. "
                "Give one number, or one for each token."
            )
        found.append([_number(value, name) for value in one] if is_list else _number(one, name))
    return found
