"""No key is ignored in silence."""

import pytest

from offbeat.cli.parsing import run_command
from offbeat.config import load_config
from offbeat.config.loading import RECIPES
from offbeat.config.presets import PRESETS
from offbeat.config.unused import check_unused
from offbeat.errors import InputError


@pytest.mark.parametrize(
    "field", [{"kl_coef": 0.1}, {"entropy_coef": 0.1}, {"normaliser": "completions"}, {"mask": "mine.py:f"}]
)
def test_sft_refuses_another_loss(field):
    config = load_config({"algorithm": {"name": "sft", **field}})  # a stored run's config still opens
    with pytest.raises(InputError, match=f"algorithm.{min(field)} would do nothing"):
        check_unused(config)


@pytest.mark.parametrize("job", ["train", "check"])
def test_it_is_refused_before_anything_is_read(job):
    with pytest.raises(InputError, match="kl_coef would do nothing"):
        run_command([job, "model=missing", "algorithm={name: sft, kl_coef: 0.1}"])


@pytest.mark.parametrize(
    ("key", "value", "unread_with", "read_with"),
    [
        ("schedule.sync_interval", 4, {"algorithm": "sft"}, {}),
        ("schedule.sync_interval", 4, {"data.rollouts": "log.jsonl"}, {}),
        ("schedule.sync_offset", 4, {"schedule.offline": True}, {}),
        ("rollout.top_k", 4, {"data.rollouts": "log.jsonl"}, {}),
        ("algorithm.refill_tries", 4, {"algorithm": "dapo", "data.rollouts": "log.jsonl"}, {}),
        ("rollout.max_turns", 2, {}, {"gym": "mine.py:Game"}),
        ("eval.temperature", 0.6, {}, {"eval.samples": 2}),
        ("algorithm.eps_high", 1, {"algorithm": "reinforce"}, {"algorithm": "cispo"}),
        ("algorithm.eps_low", 0.5, {"algorithm": "cispo"}, {}),
        ("algorithm.eps_low", 0.5, {"algorithm.mask": "mine.py:f"}, {}),
        ("algorithm.outer_low", 0.9, {}, {"algorithm": "rec-ring-is"}),
        ("algorithm.ratio", "sequence", {"algorithm": "reinforce"}, {}),
        ("algorithm.tau", 2, {}, {"algorithm": "red-weight"}),
        ("algorithm.std", "sample", {"algorithm": "dr-grpo"}, {"algorithm": "grpo"}),
    ],
)
def test_a_key_that_is_not_read_is_named_once(key, value, unread_with, read_with):
    (warning,) = check_unused(load_config(unread_with, {key: value}))
    assert warning.startswith(f"{key} has no effect, since ")
    assert not check_unused(load_config(read_with, {key: value}))


def test_no_preset_or_recipe_sets_an_unused_key():
    sources = [{"algorithm": name} for name in PRESETS] + [file.stem for file in RECIPES.glob("*.yaml")]
    assert not [warning for source in sources for warning in check_unused(load_config(source))]
