"""Run the examples in the README and the manual as they are written, but on a tiny model and for two steps."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import tiny
import yaml

from offbeat.cli.parsing import run_command
from offbeat.config import Config, load_config, read_yaml
from offbeat.config.fields import walk
from offbeat.config.loading import RECIPES
from offbeat.trainer import launch

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MATH_FILES = ["gsm8k/train.jsonl", "gsm8k/test.jsonl", "math500/test.jsonl", "aime24/test.jsonl"]
MATH_FILES += [
    "amc23/test.jsonl",
    "olympiadbench/test.jsonl",
    "aime25/test.parquet",
    "dapo_math_17k/train.parquet",
]
# Clusters and trackers have tests of their own, and need processes of their own.
SMALL = {
    "rollout": {"prompts": 2, "max_tokens": 4},
    "eval": {"limit": 2},
    "cluster": None,
    "log.trackers": [],
}
CONFIG = {
    "model": "tiny",
    "data": {"train": "my.csv"},
    "reward": "exact",
    "steps": 2,
    "rollout": {"max_tokens": 4},
}


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A working folder with every file that the examples name, where the hub models are one tiny folder."""
    import pyarrow
    import pyarrow.parquet

    monkeypatch.chdir(tmp_path)
    tiny.save(tmp_path / "tiny", max_position_embeddings=8192)
    for name in {load_config(recipe).model for recipe in RECIPES.glob("*.yaml")}:
        shutil.copytree("tiny", name)
    rows = [{"question": f"what is {i}+1?", "answer": str(i + 1)} for i in range(20)]
    for file in map(Path, MATH_FILES):
        file.parent.mkdir(exist_ok=True)
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        if file.suffix == ".parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    Path("my.csv").write_text("question,answer\n" + "".join(f"{r['question']},{r['answer']}\n" for r in rows))
    Path("tickets.csv").write_text(
        "subject,body,label\n" + "".join(f"no {i},it broke,bug\n" for i in range(9))
    )
    Path("my_file.py").write_text(
        next(code for kind, code in blocks(ROOT / "docs/rewards.md") if kind == "python")
    )
    Path("config.yaml").write_text(yaml.safe_dump(CONFIG))
    shutil.copytree(ROOT / "examples", "examples")

    start, resume = launch.start, launch.resume
    monkeypatch.setattr(launch, "start", lambda config, *rest, **more: start(_small(config), *rest, **more))
    monkeypatch.setattr(
        launch, "resume", lambda run, given, *rest: resume(run, given and {"steps": 3}, *rest)
    )
    monkeypatch.setattr("offbeat.sweeps.sweep.write_run_report", lambda run: None)  # two seconds each
    launch.start(load_config("config.yaml", {"output": "runs/my-run"}))


def _small(config):
    return load_config(config, SMALL, {"steps": min(config.steps, 2)})


def run_shell(code):
    for line in code.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["offbeat"]:
            run_command(words[1:])
        elif words[:1] == ["make"]:
            assert re.search(
                rf"^[\w -]*\b{words[1]}\b[\w -]*:", (ROOT / "Makefile").read_text(), re.MULTILINE
            )


def run_yaml(code):
    if "grid" in yaml.safe_load(code):
        Path("staleness.yaml").write_text(code)
    else:
        Path("example.yaml").write_text(code)
        launch.start(load_config("config.yaml", read_yaml("example.yaml")))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_examples_run(page, home):
    for kind, code in blocks(page):
        {"sh": run_shell, "yaml": run_yaml, "python": lambda code: exec(code, {})}[kind](code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_config_keys_exist(page):
    text = page.read_text()
    for target, heading in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        assert (page.parent / target).exists(), target
        if heading:
            titles = re.findall(
                r"^#+ (.*)", (page.parent / target if target else page).read_text(), re.MULTILINE
            )
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
    if page.name == "moving.md":  # only its last column is ours
        text = re.sub(r"^\|.*?\|", "", text, flags=re.MULTILINE)
    keys = {key for key, _ in walk(Config)}
    sections = "|".join({key.partition(".")[0] for key in keys if "." in key})
    named = set(re.findall(rf"[`'](?:({sections})\.(\w+))", text))
    assert {f"{section}.{name}" for section, name in named if name not in ("py", "json")} <= keys
