import pytest
import yaml

from offbeat.config import parse_overrides
from offbeat.errors import InputError
from offbeat.sweeps.grid import load_sweep


@pytest.fixture
def load(tmp_path):
    def load(*words, **content):
        file = tmp_path / "study.yaml"
        file.write_text(yaml.safe_dump(content, sort_keys=False))
        return load_sweep(file, parse_overrides(words))

    return load


def test_every_point_with_every_seed(load):
    wide = {"name": "rec-oneside-nois", "eps_high": 2.0, "label": "wide one"}
    sweep = load(grid={"algorithm": ["grpo", wide], "schedule.sync_interval": [20]}, seeds=[0, 1])
    assert [job.folder.as_posix() for job in sweep.jobs] == [
        f"runs/study/{name}_sync_interval-20_seed{seed}" for seed in (0, 1) for name in ("grpo", "wide-one")
    ]
    last = sweep.jobs[-1]
    assert (last.config.algorithm.eps_high, last.config.seed, last.labels) == (
        2,
        1,
        {"algorithm": "wide one"},
    )


def test_a_base_file_and_overrides(load, tmp_path):
    (tmp_path / "base.yaml").write_text("model: tiny\nsteps: 9")
    words = ["steps=2", "algorithm.kl_coef=0.1", "seeds=[7]", "grid.algorithm=[dapo]", "output=there"]
    [job] = load(*words, base="base.yaml", grid={"algorithm": ["grpo"]}).jobs
    assert job.folder.as_posix() == "there/dapo_seed7"
    assert (job.config.model, job.config.steps, job.config.algorithm.kl_coef) == ("tiny", 2, 0.1)


def test_any_value_takes_a_label_and_stays_inside_the_output(load):
    [job] = load(grid={"model": [{"label": "../" + "é" * 200, "value": "a/m"}]}, output="out").jobs
    assert (job.config.model, job.folder.parent.name) == ("a/m", "out")
    assert len(job.folder.name.encode()) < 100


def test_a_field_that_the_grid_resets_is_pointed_out(load, caplog):
    load(base={"algorithm": {"kl_coef": 0.1}}, grid={"algorithm": ["grpo"]})
    assert "algorithm.kl_coef" in caplog.text


@pytest.mark.parametrize(
    ("words", "content", "message"),
    [
        ([], {"grids": {}}, "Did you mean grid"),
        ([], {"grid": {"optim": {"lr": [1]}}}, "keys are dotted"),
        ([], {"grid": {"algorithm": ["grpo", "gpro"]}}, "gpro_seed0: algorithm.name"),
        ([], {"grid": {"seed": [1]}}, "Use seeds"),
        ([], {"grid": {"algorithm": ["grpo", {"name": "grpo", "eps_low": 0.2}]}}, "the same run"),
        ([], {"grid": {"model": ["a/m", "b/m"]}}, "different labels"),
        ([], {"seeds": 3}, "must be a list"),
        ([], {"seeds": [1, 1]}, "different seeds"),
        ([], {"format_version": 2}, "newer offbeat"),
        ([], {"base": "nowhere.yaml"}, "Cannot read nowhere"),
        (["optim.lr=1"], {"grid": {"optim.lr": [0.1]}}, "set by the grid"),
        (["seed=1"], {}, "Write seeds"),
    ],
)
def test_bad_sweeps_name_the_file_and_the_fix(load, words, content, message):
    with pytest.raises(InputError, match=f"study.yaml: .*{message}"):
        load(*words, **content)
