import json

import pytest
import yaml

from offbeat.config import load_config, to_plain


def write_lines(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def make_run(tmp_path):
    """Writes a run folder without training: one step per reward, two seconds each."""

    def make(
        name, rewards=(0.1, 0.2, 0.3), accuracy=0.5, status="finished", metrics=None, files=None, **keys
    ):
        folder = tmp_path / name
        folder.mkdir(parents=True)
        base = {"model": "org/tiny", "steps": len(rewards) or 1, "output": str(folder)}
        config = to_plain(load_config(base, keys)) | {"format_version": 1}
        (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        (folder / "run.json").write_text(json.dumps({"format_version": 1, "status": status}))
        steps = [
            {"step": step, "reward": reward, "kl": step / 100, "clip_fraction": None, "seconds": 2.0}
            | (metrics(step) if metrics else {})
            for step, reward in enumerate(rewards)
        ]
        evals = [
            {
                "version": version,
                "eval/test/accuracy": score,
                "eval/test/accuracy_low": score * 0.8,
                "eval/test/accuracy_high": score * 1.2,
                "eval/test/problems": 100,
            }
            for version, score in ((0, 0.3), (len(rewards), accuracy))
        ]
        logs = {"metrics.jsonl": steps, "evals.jsonl": evals if rewards else []}
        for file, rows in (logs | (files or {})).items():
            write_lines(folder / file, rows)
        return folder

    return make
