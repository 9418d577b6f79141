import gc
import importlib
import json
import logging
import multiprocessing
import os
import shutil
from unittest import mock

import pytest
from hypothesis import settings as hypothesis_settings

from offbeat.rewards.maths.pool import WorkerPool

if not shutil.which("nvidia-smi"):  # Triton reads this when it is first imported, which torch may do
    os.environ.setdefault("TRITON_INTERPRET", "1")

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")

# A process has one fork server, which whichever test comes first will start. Without these in it, each of the dozens
# of children that later tests fork would import them again.
multiprocessing.set_forkserver_preload(
    [
        "offbeat.trainer.lifecycle",
        "offbeat.trainer.launch",
        "offbeat.kernels.ops",
        "peft",
        "pytest",
        "transformers.models.llama.modeling_llama",
    ]
)

_FIGURES = {}
REWARD = '''
def starts_low(completions, **columns):
    """Right about half the time on a random model, so that groups are mixed."""
    return [float(text[:1] < "h") for text in completions]
'''


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing the libraries makes a million objects that last, which each full collection would go through."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)  # most of what a run makes is gone before that many objects are there
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def _what_earlier_files_left_is_collected_once():
    """Late imports and compiled kernels last too, and a sweep collects before each of its runs."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton would report its objects as leaked


@pytest.fixture(scope="session", autouse=True)
def _no_wait_for_the_disk():
    """Only a power cut could tell, and a run syncs dozens of files."""
    with mock.patch("os.fsync", os.fstat):
        yield


@pytest.fixture(scope="session", autouse=True)
def _one_pool_of_graders():
    """A worker of the `math` reward takes a second to start, so all scorers share the same ones."""
    pool = WorkerPool()
    with mock.patch("offbeat.rewards.maths.reward.WorkerPool", lambda: pool):
        with mock.patch.object(pool, "close"):
            yield
        pool.close()


@pytest.fixture
def _each_kind_of_figure_is_drawn_once():
    """A figure takes longer to draw than a tiny run to train, so the reports of the same metrics share one."""
    from offbeat.report import figures

    def once(curves, pools, log, formats, render=figures.render):
        if not curves:
            return {}
        # The page holds the SVG. The other files are that figure again, and tests/report looks into them.
        kinds = {name: (name, *curves, len(pools)) if name == "svg" else name for name in formats}
        if missing := [name for name in formats if kinds[name] not in _FIGURES]:
            _FIGURES.update((kinds[name], file) for name, file in render(curves, pools, log, missing).items())
        return {name: _FIGURES[kinds[name]] for name in formats}

    with mock.patch.object(figures, "render", once):
        yield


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
def fakes(monkeypatch):
    """Runs take the sampler and the learner of `fakes.py`, and only the tokenizer of their model."""
    monkeypatch.setattr("offbeat.policy.policy.start", importlib.import_module("fakes").start)


@pytest.fixture
def settings(tiny_model, tmp_path, _each_kind_of_figure_is_drawn_once):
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
