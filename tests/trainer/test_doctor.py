import json

import pytest

from offbeat.cli.parsing import run_command
from offbeat.errors import RunError
from offbeat.inference.engine import PagedEngine
from offbeat.trainer import doctor


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    monkeypatch.setattr(doctor, "_SHAPE", doctor._SHAPE | {"hidden_size": 96, "intermediate_size": 64})


def test_every_check_passes_here(capsys):
    run_command(["doctor", "--json"])
    checks = json.loads(capsys.readouterr().out)["checks"]
    assert len(checks) >= 8 and all(one.keys() == {"name", "ok", "detail"} and one["ok"] for one in checks)


def test_a_fault_that_the_start_up_check_cannot_see_fails_its_row_alone(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "has_bfloat16", lambda _: False)
    monkeypatch.setattr(PagedEngine, "load_weights", lambda self, weights: self.model.load_weights(weights))
    with pytest.raises(RunError, match=r"failed: full cache, new weights, float32\. "):
        run_command(["doctor"])
    assert capsys.readouterr().out.count("FAILED") == 1
