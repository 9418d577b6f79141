import json
import logging
import os
import shutil

import pytest
from hypothesis import settings as hypothesis_settings

if not shutil.which("nvidia-smi"):  # Triton reads this when it is first imported, which torch may do
    os.environ.setdefault("TRITON_INTERPRET", "1")

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")

REWARD = '''
def starts_low(completions, **columns):
    """Right about half the time on a random model, so that groups are mixed."""
    return [float(text[:1] < "h") for text in completions]
'''


@pytest.fixture(autouse=True)
def _logger_as_a_library_finds_it():
    """The command takes the logger over, which would hide later tests' warnings from `caplog`."""
    yield
    log = logging.getLogger("offbeat")
    log.handlers, log.propagate = [], True
    log.setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    import tiny

    return tiny.save(tmp_path_factory.mktemp("model"))


@pytest.fixture
def settings(tiny_model, tmp_path):
    """A config that trains in a moment."""
    rows = [{"question": f"what is {i} + {i % 3}?", "answer": str(i + i % 3)} for i in range(10)]
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "reward.py").write_text(REWARD)
    return {
        "model": tiny_model,
        "data": {"train": str(tmp_path / "train.jsonl")},
        "reward": f"{tmp_path / 'reward.py'}:starts_low",
        "rollout": {"prompts": 3, "group_size": 4, "max_tokens": 8},
        "optim": {"lr": 1e-3},
        "device": "cpu",
        "dtype": "float32",
        "steps": 3,
        "output": str(tmp_path / "run"),
    }
