"""Trains a small random model twice, once with a break, and compares the two runs bit for bit."""

import tempfile
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from offbeat.config import load_config
from offbeat.runs import Run
from offbeat.runs.files import sha256
from offbeat.trainer import launch
from offbeat.trainer.progress import Progress

WORKLOAD = {"prompts": 2, "group_size": 8, "max_tokens": 12}


class _Silent(Progress):
    def say(self, line: str) -> None:
        pass


def _save_with_tokenizer(module: Any, folder: Path) -> None:
    letters = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    letters += [f"<{index}>" for index in range(len(letters), module.config.vocab_size)]
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    transformers.logging.disable_progress_bar()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(folder)
    module.save_pretrained(folder)


def _checksum(completions: list[str], **_: Any) -> list[float]:
    """This reward differs within nearly every group, so that every step learns."""
    return [sum(text.encode()) % 7 / 6 for text in completions]


def _outcome(run: Run) -> tuple[list[Any], list[str]]:
    return list(run.rollouts()), [sha256(file) for file in sorted(run.path.glob("model/*.safetensors"))]


def exact_resume(module: Any, settings: dict[str, Any]) -> tuple[bool, str]:
    with tempfile.TemporaryDirectory(prefix="offbeat-") as folder:
        _save_with_tokenizer(module, model := Path(folder, "model"))
        shared = {"model": str(model), "data.train": "arithmetic", "reward": _checksum, "rollout": WORKLOAD}
        shared |= {"optim.lr": 1e-4, "optim.decay": "constant"} | settings
        whole, broken = (
            launch.start(load_config(shared, {"steps": steps, "output": f"{folder}/{steps}"}), _Silent())
            for steps in (2, 1)
        )
        resumed = launch.resume(broken.path, {"steps": 2, "reward": _checksum}, _Silent())
        if not all(row["grad_norm"] for row in whole.metrics):
            return False, "a step had no finite gradient"
        if _outcome(resumed) != _outcome(whole):
            return False, "the resumed run differs from the unbroken one"
        return True, "rollouts and weights are the same to the last bit"
