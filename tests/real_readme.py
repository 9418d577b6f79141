"""The README's example learns as it is written. This takes minutes, so `make test-readme` runs it."""

import re
from pathlib import Path


def test_the_example_learns(tmp_path, monkeypatch):
    readme = (Path(__file__).parent.parent / "README.md").read_text()
    [code] = re.findall(r"^```python\n(.*?)^```", readme, re.MULTILINE | re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(code, names := {})
    run = names["run"]
    before, after = run.evals[0], run.evals[-1]
    assert after["eval/holdout/accuracy_low"] > before["eval/holdout/accuracy_high"]
    assert after["eval/holdout/accuracy"] - before["eval/holdout/accuracy"] > 0.3
    assert sum(row["tokens"] for row in run.metrics) < 10_000  # a few minutes' work for one core
