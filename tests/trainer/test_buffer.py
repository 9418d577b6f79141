import dataclasses
from pathlib import Path

import pytest

from offbeat.formats.batches import from_line
from offbeat.runs.files import read_lines
from offbeat.trainer import buffer
from offbeat.trainer.buffer import Buffer

FILE = Path(__file__).parents[1] / "stored/v2/episodes/game/checkpoints/step-000001/queue/000001.jsonl"


@pytest.fixture
def batches():
    batch = from_line(*read_lines(FILE), Path())
    return [dataclasses.replace(batch, step=step) for step in range(3)]


def test_the_next_batch_never_touches_the_disk_and_far_ones_wait_there(tmp_path, monkeypatch, batches):
    monkeypatch.setattr(buffer, "_IN_MEMORY", 1)
    held = Buffer(tmp_path / "queue")
    for batch in batches:
        held.put(batch)
    assert sorted(file.stem for file in held.folder.iterdir()) == ["000001", "000002"]
    for batch in batches:
        assert held.get(batch.step) == batch
        held.done(batch.step)
    assert held.files() == []


def test_a_checkpoint_gets_every_waiting_batch(tmp_path, batches):
    held = Buffer(tmp_path / "queue")
    for batch in batches:
        held.put(batch)
    held.done(0)
    assert len(held.files()) == 2
    again = Buffer(tmp_path / "again", 1, held.folder)
    assert again.first_unsampled == 3 and [again.get(1), again.get(2)] == batches[1:]
