import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import tiny
import yaml

import offbeat
from offbeat.cli import main
from offbeat.cli.progress import Display
from offbeat.console.text import printable


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        monkeypatch.setattr(sys, "argv", ["offbeat", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            main()
        output = capsys.readouterr()
        assert ended.value.code == status, output.err
        return output

    return run


@pytest.fixture
def config(settings, tmp_path):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))
    return tmp_path / "config.yaml"


def test_train_resume_eval_export_report(command, config):
    trained = command("train", config, "steps=2", "data.holdout=0.2")
    assert (
        "run/report.html" in trained.out and "step 2/2  reward" in trained.err and "tokens/s" in trained.err
    )
    assert "step 3/3" in command("resume", "run", "steps=3").err
    scores = json.loads(command("eval", "run", "--json").out)
    assert scores["eval/holdout/accuracy"] == offbeat.Run("run").evals[-1]["eval/holdout/accuracy"]
    command("export", "run", "plain")
    assert "train/accuracy" not in command("eval", "run", "data.eval.mine=train.jsonl").out
    command("report", "run", "-o", "out/report.html")
    assert Path("plain/model.safetensors").is_file() and Path("out/report.pdf").is_file()


def test_sample_then_train_and_sweep(command, config):
    command("sample", config, "steps=2", "-o", "rollouts.jsonl")
    assert len(Path("rollouts.jsonl").read_text().splitlines()) == 2 * 3 * 4
    command("sample", config, "-o", "rollouts.jsonl", status=2)
    command("train", config, "data.rollouts=rollouts.jsonl")
    Path("sweep.yaml").write_text(
        f"base: {config}\ngrid: {{algorithm: [grpo, rloo]}}\nseeds: [0]\noutput: swept"
    )
    command("sweep", "sweep.yaml", "steps=1")
    assert len(list(Path("swept").rglob("metrics.jsonl"))) == 2


def test_check(command, config):
    assert json.loads(command("check", config, "--json", "steps=1").out)["problems"][1] == {
        "prompt": "what is 1 + 1?",
        "answer": "2",
    }


def test_grade(command):
    rows = [("The answer is $1,250.", 1250), (r"\boxed{3}", "4"), ("", "1"), ("A: 72", "Add them.\n#### 72")]
    Path("rows.jsonl").write_text("".join(json.dumps({"response": r, "gold": g}) + "\n" for r, g in rows))
    assert [json.loads(line)["reward"] for line in command("grade", "rows.jsonl").out.splitlines()] == [
        1,
        0,
        0,
        1,
    ]
    Path("rows.csv").write_text("response,answer\n1,1\n")
    assert "rows.csv line 2 has no gold" in command("grade", "rows.csv", "--reward", "exact", status=2).err


def test_the_demo_shows_before_and_after(command, tiny_model):
    shown = command("demo", f"model={tiny_model}", "steps=2", "eval.limit=4").out
    assert all(
        part in shown
        for part in ("accuracy on 4 problems", "  Reverse: ", "before: ", "after:  ", "runs/demo-")
    )


def test_a_csv_of_texts_and_categories(command, tiny_model):
    Path("mail.csv").write_text(
        "subject,body,category\n" + "".join(f"re {i},text {i},{'ab'[i % 2]}\n" for i in range(300))
    )
    template = "data.template=pick a category. {subject} {body}"
    command(
        "train",
        f"model={tiny_model}",
        "data.train=mail.csv",
        template,
        "data.holdout=0.1",
        "reward=exact",
        "rollout.max_tokens=1",
        "steps=1",
        "output=run",
    )
    assert offbeat.Run("run").evals[0]["eval/holdout/problems"] == 34  # about a tenth, by their content
    assert next(offbeat.Run("run").rollouts())["prompt"].startswith("pick a category. re ")


def test_a_long_prompt_is_reported_and_left_out(command, tmp_path):
    model = tiny.save(tmp_path / "short", max_position_embeddings=64)
    prompts = [f"say {i}" for i in range(9)]
    Path("rows.jsonl").write_text(
        "".join(json.dumps({"prompt": p, "answer": "1"}) + "\n" for p in [*prompts, "x" * 200])
    )
    said = command(
        "train",
        f"model={model}",
        "data.train=rows.jsonl",
        "reward=exact",
        "rollout={max_tokens: 4, prompts: 9}",
        "steps=2",
        "output=run",
    )
    assert "rows.jsonl line 10" in said.err
    assert {row["prompt"] for row in offbeat.Run("run").rollouts()} == set(prompts)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train", "absent.yaml"], "Cannot read absent.yaml"),
        (["train", "model=x"], "Nothing to train on"),
        (["train", "data.train=arithmetic"], "No model is named"),
        (["train", "data.train=arithmetic", "model=./absent"], "there is no folder ./absent"),
        (["train", "data.train=absent.jsonl", "model=x"], "absent.jsonl"),
        (["resume", "."], "not a run folder"),
        (["train", "st\x1b[2Jeps=1"], r"st\x1b[2Jeps"),
    ],
)
def test_bad_input_exits_with_2_and_leaves_nothing(command, words, message):
    said = command(*words, status=2)
    assert message in said.err and "Traceback" not in said.err and not said.out
    assert not list(Path().iterdir())


def test_escape_codes_are_shown_not_obeyed():
    assert printable("a\x1b]0;x\x07\x9b\r\u202e\n\té") == "a\\x1b]0;x\\x07\\x9b\\r\\u202e\n\té"


@pytest.mark.parametrize(
    ("reward", "loss", "expected"),
    [(0.5, 1.25, "reward 0.500"), (None, 1.25, "loss 1.250"), (None, 0.0, "reward none")],
)
def test_the_live_display(monkeypatch, capsys, reward, loss, expected):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "120")
    display = Display()
    display.on_start(0, 4)
    times = {"seconds": 2.0, "seconds/learning": 1.0}
    display.on_step({"step": 0, "reward": reward, "loss": loss, "tokens": 300} | times)
    display.close()
    shown = capsys.readouterr().err
    assert all(part in shown for part in ("1/4", expected, "150 tokens/s", "left"))


def offbeat_process(*words, **environment):
    command = [sys.executable, "-X", "importtime", "-m", "offbeat", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@pytest.mark.parametrize(("words", "status"), [(["--help"], 0), (["train", "stepz=1"], 2)])
def test_help_and_config_errors_import_nothing_heavy(words, status):
    done = offbeat_process(*words)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == status and "offbeat.cli" in imported
    assert imported.isdisjoint(
        {"torch", "transformers", "numpy", "matplotlib", "sympy", "pyarrow", "pydantic"}
    )


def test_no_network_and_no_cached_model_is_one_clear_message(tmp_path):
    done = offbeat_process(
        "demo", f"output={tmp_path / 'run'}", HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path)
    )
    (said,) = [line for line in done.stderr.splitlines() if not line.startswith("import time")]
    assert done.returncode == 2 and "hub cannot be reached" in said


def test_sigterm_saves_and_exits_with_130(config, settings):
    words = [sys.executable, "-m", "offbeat", "train", config, "steps=100000"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not Path(settings["output"], "metrics.jsonl").exists():
            time.sleep(0.01)
        process.send_signal(signal.SIGTERM)
        said = process.communicate()[1]
    steps = len(offbeat.Run(settings["output"]).metrics)
    assert process.returncode == 130 and f"carries on from step {steps}." in said


def test_log_metric_overwrites_none_of_ours(settings, tmp_path):
    plain = offbeat.train(settings, steps=1).metrics[0]

    def starts_low(completions, log_metric, **columns):
        for name in [*plain, "reward/mine"]:
            log_metric(name, -7)
        return [float(text[:1] < "h") for text in completions]

    row = offbeat.train(settings, steps=1, reward=starts_low, output=tmp_path / "b").metrics[0]
    assert {key for key, value in row.items() if value == -7} == {
        "reward/mine",
        *(f"user/{k}" for k in plain),
    }


@pytest.mark.parametrize(
    ("words", "status"),
    [(["train", "config.yaml"], 0), (["grade", "rows.jsonl", "--reward", "exact"], 0), (["resume", "."], 2)],
)
def test_a_reader_that_has_gone_changes_nothing(config, tmp_path, words, status):
    (tmp_path / "rows.jsonl").write_text('{"response": "1", "gold": "1"}\n' * 2000)
    reward = tmp_path / "reward.py"
    reward.write_text(reward.read_text().replace("    return", "    print('x' * 10000)\n    return"))
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(
        [sys.executable, "-m", "offbeat", *words], stdout=writing, stderr=writing, cwd=tmp_path
    )
    os.close(writing)
    assert done.returncode == status
    if words[0] == "train":
        assert [row["reward_errors"] for row in offbeat.Run(tmp_path / "run").metrics] == [0, 0, 0]


def test_sigterm_after_the_last_token_keeps_the_finished_run_and_exits_with_130(command, config, tmp_path):
    reward = tmp_path / "reward.py"
    reward.write_text(
        "import signal\n"
        + reward.read_text().replace("    return", "    signal.raise_signal(15)\n    return")
    )
    command("train", config, "steps=1", status=130)
    command("resume", "run")
    assert offbeat.Run("run").status == "finished" and Path("run/model/model.safetensors").is_file()
