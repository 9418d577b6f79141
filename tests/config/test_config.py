import contextlib
import dataclasses

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from offbeat.config import Config, load_config, parse_overrides, to_plain
from offbeat.config.fields import walk
from offbeat.config.reference import key_table
from offbeat.errors import InputError
from offbeat.runs.stored_config import write_config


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
        ("rollout.temperature=0", "rollout.temperature is 0.0, but must be above 0."),
        ("eval.limit=0", "eval.limit is 0, but must be at least 1."),
        ("data.holdout=1", "data.holdout is 1.0, but must be below 1."),
        ("log.kl_share=2", "log.kl_share is 2.0, but must be at most 1."),
        ('schedule.offline="\\ud800"', "must be true or false"),
        ("schedule.offline=1", "must be true or false"),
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


def test_a_command_line_can_turn_the_best_weights_off():
    assert load_config({}, *parse_overrides(["checkpoint.best=false"])).checkpoint.best is None


def test_the_reference_is_up_to_date(pytestconfig):
    assert key_table() in (pytestconfig.rootpath / "docs" / "config.md").read_text()


@pytest.mark.parametrize("way", ["stored", "stored by the first release", "load_config", "replace"])
@pytest.mark.parametrize(
    ("first", "change"),
    [
        ({"algorithm": "mel"}, {"algorithm": "grpo"}),
        ({"algorithm": "mel", "mel": {"pairs": 2}}, {"algorithm": "grpo"}),
        ({}, {"lora": {}}),
        ({"lora": {}}, {"lora": None}),
        ({"optim": {"lr": 3e-6}}, {"lora": {}}),
        ({"data": {"rollouts": "r.jsonl"}}, {"data": {"rollouts": None}}),
    ],
)
def test_derived_defaults_follow_a_change(tmp_path, way, first, change):
    found = changed(tmp_path, way, first, change)
    assert to_plain(found) | {"output": None} == to_plain(Config(**first | change))


@pytest.mark.parametrize("way", ["stored", "load_config", "replace"])
def test_a_value_that_the_user_set_stays_even_if_it_is_the_default(tmp_path, way):
    assert changed(tmp_path, way, {"optim": {"lr": 1e-6}}, {"lora": {}}).optim.lr == 1e-6
    assert changed(tmp_path, way, {"algorithm": "mel", "mel": {}}, {"algorithm": "grpo"}).mel.pairs == 1
    offline = {"data": {"rollouts": "r.jsonl"}, "schedule": {"sync_interval": 4}}
    schedule = changed(tmp_path, way, offline, {"data": {"rollouts": None}}).schedule
    assert (schedule.sync_interval, schedule.offline) == (4, False)


def changed(folder, way, first, change):
    if way == "replace":
        return dataclasses.replace(Config(**first), **change)
    if way == "load_config":
        return load_config(Config(**first), change)
    file = folder / "config.yaml"
    write_config(Config(**first), folder)
    if way != "stored":
        file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text())))
    return load_config(file, change)


def test_a_stored_config_is_complete_and_an_edit_to_it_holds(tmp_path):
    file = tmp_path / "config.yaml"
    write_config(Config(algorithm="mel", rollout={"stop": ["09", "1e3", "no", "1:30"]}), tmp_path)
    stored = yaml.safe_load(file.read_text())
    assert (stored["optim"]["lr"], stored["mel"]["pairs"]) == (1e-6, 1)
    file.write_text(file.read_text().replace("lr: 1.0e-06", "lr: 2.0e-06"))
    found = config("lora={}", base=file)
    assert (found.optim.lr, found.rollout.stop) == (2e-6, ("09", "1e3", "no", "1:30"))


def test_replace_takes_a_new_rate_or_preset():
    first = Config(algorithm={"name": "grpo", "tau": 2})
    optim, algorithm = (
        dataclasses.replace(first.optim, lr=1e-6),
        dataclasses.replace(first.algorithm, name="rloo"),
    )
    found = dataclasses.replace(first, lora={}, optim=optim, algorithm=algorithm)
    assert found == Config(lora={}, optim={"lr": 1e-6}, algorithm={"name": "rloo", "tau": 2})


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("0100", 100), ("-09", -9), ("1_000", 1000), ("0x10", 16), ("-.5", -0.5), ("010.5", 10.5)],
        *[("1:30", "1:30"), ("1:30.5", "1:30.5"), ("2024-01-02", "2024-01-02"), ("=", "="), ("no", False)],
        ("{on: 1}", {"on": 1}),
    ],
)
def test_yaml_values_mean_what_they_seem_to(tmp_path, text, value):
    (tmp_path / "c.yaml").write_text(f"algorithm:\n  options:\n    x: {text}")
    for found in (config(base=tmp_path / "c.yaml"), config(f"algorithm.options.x={text}")):
        assert repr(found.algorithm.options["x"]) == repr(value)


def test_no_is_a_word_where_text_is_wanted():
    found = config("steps=0100", "rollout.stop=[no, Yes]", "data={answer_key: on}", "schedule.offline=yes")
    assert (found.steps, found.rollout.stop, found.data.answer_key) == (100, ("no", "Yes"), "on")
    assert found.schedule.offline is True
