import hashlib
import json
import threading
import weakref

import pytest
import safetensors.torch
import tiny
import torch
from runs_support import save_now, stored

from offbeat.algorithms import Loss
from offbeat.errors import InputError
from offbeat.runs import checkpoints, writing
from offbeat.runs.checkpoints import Checkpoints
from offbeat.runs.writing import Writing
from offbeat.samples import TrainSample


def test_views_and_tensors_that_share_memory_are_written_as_the_library_would(tmp_path):
    matrix = torch.arange(12.0).view(3, 4)
    tensors = {
        "scalar": torch.tensor(2.0),
        "codes": torch.arange(3, dtype=torch.uint8),
        "größe/T": matrix.T,
        "empty": matrix[:0],
        "every other": matrix[0, ::2],
        "parameter": torch.nn.Parameter(matrix),
    }
    digests = Writing(tmp_path, {"file": tensors}).result()
    expected = safetensors.torch.save({name: t.detach().contiguous().clone() for name, t in tensors.items()})
    assert (tmp_path / "file").read_bytes() == expected
    assert digests == {"file": hashlib.sha256(expected).hexdigest()}


def test_a_failed_write_is_an_os_error(tmp_path):
    with pytest.raises(OSError, match="No such file"):
        Writing(tmp_path / "absent", {"file": {"a": torch.ones(1)}}).result()


@pytest.mark.parametrize("room", [True, False])
def test_steps_that_overtake_the_disk_change_nothing_in_the_checkpoint(tmp_path, monkeypatch, room):
    """With room for a copy the step goes ahead of the disk, and without it the step waits."""
    gate, write = threading.Event(), Writing._write_file
    monkeypatch.setattr(Writing, "_write_file", lambda *given: gate.wait(60) and write(*given))
    monkeypatch.setattr(writing, "spare_memory", lambda: 2**40 if room else gate.set() or 0)
    learner, store = tiny.learner(), Checkpoints(tmp_path)
    before = {
        stem: {n: t.detach().clone() for n, t in own.items()} for stem, own in learner.tensors().items()
    }
    unfinished = store.save(1, learner.save, [], keep=1)
    learner.forward_backward([TrainSample([4, 5], [6, 7], weight=1.0, loss="nll")], Loss())
    learner.optim_step(0.1)
    assert unfinished.tensors.future.done() != room and not (room and store.steps())
    gate.set(), unfinished.whole.result()
    assert not any(map(torch.equal, before["weights"].values(), learner.tensors()["weights"].values()))
    torch.testing.assert_close({stem: stored(store.path(1), stem) for stem in before}, before, atol=0, rtol=0)


class Remote:
    """Stands in for a tensor elsewhere, and records the most bytes that were fetched and still held."""

    held = peak = 0

    def __init__(self, tensor):
        self._tensor, self.shape, self.dtype, self.copy_ = tensor, tensor.shape, tensor.dtype, tensor.copy_

    def cpu(self):
        array = self._tensor.numpy().copy()
        Remote.held += array.nbytes
        Remote.peak = max(Remote.peak, Remote.held)
        weakref.finalize(array, Remote.release, array.nbytes)
        return torch.from_numpy(array)

    @staticmethod
    def release(size):
        Remote.held -= size


def state(make=torch.randn):
    """The weights take 40 bytes, and the optimiser 16, 16, 48 and 16."""
    sizes = {"weights": [5, 5], "optimiser": [4, 4, 12, 4]}
    return {stem: {f"t{i}": make(n) for i, n in enumerate(counts)} for stem, counts in sizes.items()}


def remote(tensors):
    return {stem: {name: Remote(t) for name, t in named.items()} for stem, named in tensors.items()}


@pytest.fixture
def sharded(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "SHARD_BYTES", 20)
    store = Checkpoints(tmp_path)
    for step in (1, 2):
        save_now(store, step, state(), keep=2)
    return store


@pytest.mark.parametrize(
    ("limit", "stems", "room", "peak"),
    [
        (96, ["weights", "optimiser"], 272, 136),
        (40, ["weights", *(f"optimiser-0000{n}-of-00003" for n in (1, 2, 3))], 271, 48),
    ],
)
def test_tensors_elsewhere_come_one_at_a_time_if_all_do_not_fit(
    tmp_path, monkeypatch, limit, stems, room, peak
):
    monkeypatch.setattr(writing, "spare_memory", lambda: room)
    monkeypatch.setattr(checkpoints, "SHARD_BYTES", limit)
    monkeypatch.setattr(Remote, "peak", 0)
    store, saved, loaded = Checkpoints(tmp_path), state(), state(torch.zeros)
    save_now(store, 1, remote(saved), keep=1)
    assert (Remote.peak, Remote.held) == (peak, 0)
    manifest = json.loads((store.path(1) / "checkpoint.json").read_text())
    assert manifest["format_version"] == 6
    assert list(manifest["sha256"]) == [*(f"{stem}.safetensors" for stem in stems), "state.json"]
    assert {file.name for file in store.path(1).iterdir()} == {*manifest["sha256"], "checkpoint.json"}
    assert len({file.stat().st_mode for file in store.path(1).iterdir()}) == 1
    assert store.newest_good() == 1
    store.load(1, remote(loaded))
    torch.testing.assert_close(loaded, saved, atol=0, rtol=0)


def test_a_lost_shard_is_damage(sharded, caplog):
    (sharded.path(2) / "weights-00002-of-00002.safetensors").unlink()
    assert sharded.newest_good() == 1
    assert "weights-00002-of-00002.safetensors cannot be read" in caplog.text


def test_shards_of_another_model_change_no_weight(sharded):
    weights = {"t0": torch.zeros(5), "t1": torch.zeros(6)}
    with pytest.raises(InputError, match="does not fit the model"):
        sharded.load(2, {"weights": weights})
    assert not weights["t0"].any()
