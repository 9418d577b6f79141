import contextlib

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from offbeat.config import Config, load_config, parse_overrides, to_plain
from offbeat.config.fields import walk
from offbeat.config.reference import key_table
from offbeat.errors import InputError


def config(*words, base=None):
    return load_config(base, *parse_overrides(words))


def test_exponents_are_numbers_and_templates_are_text(tmp_path):
    file = tmp_path / "c.yaml"
    file.write_text(
        "optim: {lr: 1e-6}\nalgorithm: {name: reinforce, options: {width: 3e-1}}", encoding="utf-16"
    )
    found = config("data.template={subject}: {body} # now", "output=007", base=file)
    assert (found.optim.lr, found.algorithm.options) == (1e-6, {"width": 0.3})
    assert (found.data.template, found.output) == ("{subject}: {body} # now", "007")


def test_overrides_merge_but_a_presets_name_resets_its_fields():
    base = {"algorithm": {"name": "grpo", "eps_low": 0.6}, "rollout": {"prompts": 3}}
    merged = config("algorithm.eps_high=2", "rollout={max_tokens: 9}", base=base)
    assert (merged.algorithm.eps_low, merged.algorithm.eps_high, merged.rollout.prompts) == (0.6, 2, 3)
    for words in (["algorithm=rloo", "algorithm.tau=2"], ["algorithm.tau=2", "algorithm.name=rloo"]):
        reset = config(*words, base=load_config(base)).algorithm
        assert (reset.eps_low, reset.mask, reset.advantage, reset.tau) == (0.2, "none", "leave-one-out", 2)


def test_defaults_that_follow_other_keys():
    assert [config(*words).optim.lr for words in ([], ["lora.rank=4"], ["lora={}", "optim.lr=3e-6"])] == [
        1e-6,
        1e-5,
        3e-6,
    ]
    assert config("algorithm=mel").mel.pairs == 1 and config().mel is None


def test_eval_sets_get_names():
    assert list(config("data.eval=[math500/test.jsonl, held.csv, {path: openai/gsm8k}]").data.eval) == [
        "math500",
        "held",
        "gsm8k",
    ]


def test_config_takes_dicts():
    assert Config(rollout={"prompts": 2}, algorithm="grpo") == config("rollout.prompts=2", "algorithm=grpo")


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("rollout.promts=3", "Unknown key rollout.promts. Did you mean rollout.prompts?"),
        ("lr=1", "Did you mean optim.lr?"),
        ("algorithm=grpoo", "Did you mean grpo?"),
        ("reward=maths", "Did you mean math?"),
        ("steps=2.5", "steps is 2.5, but must be a whole number"),
        ("steps=true", "must be a whole number"),
        ("rollout.temperature=0", "must be above 0"),
        ("optim.lr=.nan", "must be a number"),
        ("rollout.stop=[1]", "Put it in quotes"),
        ("schedule=4", "must be a mapping"),
        ("rollout={", "not valid YAML"),
        ("steps", "key=value"),
        ("format_version=2", "newer offbeat"),
    ],
)
def test_errors_name_the_key_and_the_fix(word, message):
    with pytest.raises(InputError) as error:
        config(word)
    assert message in str(error.value)


def test_a_repeated_key_names_its_line(tmp_path):
    (tmp_path / "c.yaml").write_text("steps: 1\nseed: 2\nsteps: 3\n")
    with pytest.raises(InputError, match=r"c\.yaml line 3.*steps comes twice"):
        config(base=tmp_path / "c.yaml")


SCALARS = st.none() | st.booleans() | st.integers(-2, 9) | st.floats() | st.text("ab1e-.: {", max_size=4)
VALUES = (
    SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(st.sampled_from(["name", "path", "x"]), SCALARS)
)


@given(st.sampled_from([key for key, _ in walk(Config)]), VALUES)
def test_any_value_is_refused_clearly_or_survives_being_stored(key, value):
    found = None
    with contextlib.suppress(InputError):
        found = load_config(None, {key: value})
    if found is not None:
        stored = yaml.safe_dump(to_plain(found))
        assert yaml.safe_dump(to_plain(load_config(yaml.safe_load(stored)))) == stored


def test_the_reference_is_up_to_date(pytestconfig):
    assert key_table() in (pytestconfig.rootpath / "docs" / "config.md").read_text()
