"""Which key chooses the best weights, and how `best/` is swapped."""

import os
import shutil
from pathlib import Path

import pytest

from offbeat.config import load_config
from offbeat.runs import files
from offbeat.runs.best import Best, best_key, evaluations_without_gain, score_in
from offbeat.runs.stored_config import flat_settings


def scores(name, first_reward, **more):
    logged = {"accuracy": 0.0, "reward": 0.4, f"reward/{first_reward}": 0.4} | more
    return {f"eval/{name}/{key}": value for key, value in logged.items()}


@pytest.mark.parametrize(
    ("settings", "evaluation", "key"),
    [
        ({}, scores("a", "math") | scores("b", "math"), "eval/a/accuracy"),
        ({}, scores("a", "judge"), "eval/a/reward"),
        ({"correct_at": 0.5}, scores("a", "judge"), "eval/a/accuracy"),
        ({}, scores("a", "math", loss=2.0), "eval/a/loss"),
        ({}, scores("a", "math", on_training_data=1) | scores("b", "exact"), "eval/b/accuracy"),
        ({}, {"eval/a/problems": 0} | scores("b", "mine"), "eval/b/reward"),
        ({}, {"eval/a/problems": 0}, None),
        ({"checkpoint.best": False}, scores("a", "math"), None),
        ({"checkpoint.best": None}, scores("a", "math"), None),
    ],
)
def test_auto_picks_a_score_that_can_move(settings, evaluation, key):
    assert best_key(load_config(settings), [{"version": 0} | evaluation]) == key


def test_only_a_loss_is_better_when_lower_and_a_missing_score_is_never_best():
    for key, beaten, waited in [("eval/a/loss", [True, False], 2), ("eval/a/reward/loss", [False, True], 0)]:
        assert [Best(key, -2, 0).is_beaten_by({key: x}) for x in (-3, -1, -2, None)] == [
            *beaten,
            False,
            False,
        ]
        assert evaluations_without_gain([{key: x} for x in (2, 1, None, 1, 3)], key) == waited


def test_an_evaluation_in_which_every_episode_failed_has_no_score_under_any_key():
    failed = {"eval/a/accuracy": 0.0, "eval/a/reward": None}
    assert score_in(failed, "eval/a/accuracy") is score_in(failed, best_key(load_config(), [failed])) is None
    assert best_key(load_config({"checkpoint.best": "eval/a/reward/mine"}), [failed]) == "eval/a/reward/mine"


def test_an_older_record_finds_its_score_under_a_new_key_in_the_log():
    old, evals = Best("a", 5, 2), [{"version": 0, "b": 9}, {"version": 2, "b": 7}]
    assert (old.under("b", evals).value, old.under("b", evals[:1])) == (7, old)


def test_a_sweep_from_before_the_default_is_the_same_experiment():
    assert flat_settings(load_config({"checkpoint.best": None})) == flat_settings(load_config())


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_kill_at_any_moment_leaves_a_whole_best(tmp_path, monkeypatch, can_exchange):
    def write(version):
        with files.replacing(tmp_path / "best") as partial:
            partial.mkdir()
            (partial / "weights").write_text(str(version))
            Best("key", version, version).write(partial)

    def after_a_look(call):
        def looking(*arguments, **options):
            if not copying:
                copying.append(True)
                shutil.copytree(tmp_path, moments / str(len([*moments.iterdir()])))
                copying.clear()
            return call(*arguments, **options)

        return looking

    write(1)
    copying, moments = [], Path(f"{tmp_path}-moments")
    moments.mkdir()
    with monkeypatch.context() as patch:
        if not can_exchange:
            patch.setattr(files, "_exchanged", lambda *paths: False)
        for name in ("rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, after_a_look(getattr(os, name)))
        write(2)
    left = list(moments.iterdir())
    assert all((one / "best").is_dir() for one in left) == can_exchange
    found = {(Best.of(one).version, (one / "best/weights").read_text()) for one in left}
    assert found == {(1, "1"), (2, "2")} and [*tmp_path.iterdir()] == [tmp_path / "best"]
