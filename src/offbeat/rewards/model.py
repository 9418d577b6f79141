"""This reward is the one logit of a sequence classifier, as with TRL's reward models."""

import functools
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import torch
import transformers

from offbeat.config import ModelSettings
from offbeat.errors import InputError
from offbeat.models import context_length, hardware, load_tokenizer
from offbeat.models.sources import opening
from offbeat.records import Trajectory
from offbeat.rewards.base import RewardContext, RewardFn, RewardResult
from offbeat.rewards.user.conventions import as_result

_BATCH_TOKENS = 4096


class ModelReward(RewardFn):
    def __init__(self, model: str, device: str) -> None:
        self.name, self.settings = PurePath(model).name, ModelSettings(model, device=device)
        with opening(self.settings) as name:
            self.architecture = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        classes = self.architecture.architectures or ["ForSequenceClassification"]
        if self.architecture.num_labels != 1 or not classes[0].endswith("ForSequenceClassification"):
            raise InputError(
                f"reward.model: {model} is no sequence classifier with one label. Name a reward model."
            )
        self.tokenizer = load_tokenizer(self.settings)

    @functools.cached_property
    def _model(self) -> Any:
        """The weights load on first use, so that `offbeat check` needs none."""
        device = hardware.choose_device(self.settings.device)
        dtype = hardware.choose_dtype("auto" if device.type == "cuda" else "float32", device)
        with opening(self.settings) as name:
            model = transformers.AutoModelForSequenceClassification.from_pretrained(
                name, dtype=dtype, use_safetensors=True, trust_remote_code=False
            )
        return model.to(device).eval()

    def __call__(self, trajectories: Sequence[Trajectory], context: RewardContext) -> list[RewardResult]:
        rows, text_model = list(map(self._encode, trajectories)), self.architecture.get_text_config()
        room, pad = context_length(text_model) or 10**9, text_model.pad_token_id
        results = [
            RewardResult(None, f"it has {len(row)} tokens, and the model takes 1 to {room}", blamed=True)
            for row in rows
        ]
        order = sorted(
            (at for at, row in enumerate(rows) if 0 < len(row) <= room), key=lambda at: -len(rows[at])
        )
        while order:
            longest = len(rows[order[0]])
            # A decoder finds a row's last token by its padding, so one with no pad token takes one row at a time.
            size = 1 if pad is None else max(_BATCH_TOKENS // longest, 1)
            batch, order = order[:size], order[size:]
            ids = [rows[at] + [pad] * (longest - len(rows[at])) for at in batch]
            mask = [[place < len(rows[at]) for place in range(longest)] for at in batch]
            with torch.no_grad():
                inputs = torch.tensor([ids, mask], device=self._model.device)
                logits = self._model(input_ids=inputs[0], attention_mask=inputs[1]).logits
            for at, value in zip(batch, logits[:, 0].tolist(), strict=True):
                results[at] = as_result(value, {})
        return results

    def _encode(self, trajectory: Trajectory) -> list[int]:
        """Tokenises the conversation, in which the completion cannot forge a control token."""
        prompt = trajectory.problem.prompt
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages = [*messages, *trajectory.replies]
        if self.tokenizer.chat_template:
            return self.tokenizer.apply_chat_template(
                messages, return_dict=False, sanitize_control_tokens=True
            )
        return self.tokenizer.encode(
            "".join(message["content"] for message in messages), split_special_tokens=True
        )
