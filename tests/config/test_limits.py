"""What is absurd is refused before any work is done on it."""

import pytest

from offbeat.config import Config, Data, load_config, parse_overrides
from offbeat.config.fields import walk
from offbeat.config.limits import LIMITS
from offbeat.data import load_data
from offbeat.errors import InputError
from offbeat.sweeps.grid import load_sweep


@pytest.mark.parametrize("key", [key for key, _ in walk(Config) if key in LIMITS])
def test_a_key_takes_its_limit_and_no_more(key):
    others = {"rollout": {"prompts": 1, "group_size": 1, "engine": "vllm"}}
    load_config(others, {key: LIMITS[key]})
    with pytest.raises(InputError, match=rf"{key} is .* the limit is"):
        load_config(others, {key: LIMITS[key] + 1})


def test_products_of_keys_have_limits():
    with pytest.raises(InputError, match=r"prompts × rollout.group_size is 100,000,000"):
        load_config({"rollout": {"prompts": 10**4, "group_size": 10**4}})
    with pytest.raises(InputError, match=r"problems to draw for data.train"):
        load_data(Data(train=lambda: iter(dict, None)), 0, needed=10**9)


def test_a_grid_of_a_million_runs(tmp_path):
    values = list(range(1, 1001))
    (tmp_path / "sweep.yaml").write_text(f"grid: {{steps: {values}}}\nseeds: {values}")
    with pytest.raises(InputError, match=r"number of runs is 1,000,000"):
        load_sweep(tmp_path / "sweep.yaml")


@pytest.mark.parametrize("form", ["[{}]", "{{<<: [{}]}}"])
def test_aliases_that_expand_to_gigabytes(tmp_path, form):
    levels = [f"a{n + 1}: &a{n + 1} " + form.format(", ".join([f"*a{n}"] * 10)) for n in range(12)]
    (tmp_path / "config.yaml").write_text("\n".join(["a0: &a0 {x: 1}", *levels]))
    with pytest.raises(InputError, match=r"config.yaml has aliases"):
        load_config(tmp_path / "config.yaml")
    with pytest.raises(InputError, match=r"aliases"):
        parse_overrides(["algorithm.options=&a [*a]"])
    assert parse_overrides(["x=[&a [1], *a]"]) == [{"x": [[1], [1]]}]
