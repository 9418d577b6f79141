import hashlib
import json
import weakref

import pytest
import torch
from safetensors.torch import load_file

from offbeat.errors import InputError
from offbeat.runs import checkpoints
from offbeat.runs.checkpoints import Checkpoints, write_tensors


def test_views_and_tensors_that_share_memory_are_written(tmp_path):
    matrix = torch.arange(12.0).view(3, 4)
    tensors = {
        "scalar": torch.tensor(2.0),
        "größe/T": matrix.T,
        "empty": matrix[:0],
        "every other": matrix[0, ::2],
    }
    tensors["parameter"] = torch.nn.Parameter(matrix)
    digest = write_tensors(tmp_path / "file", tensors)
    torch.testing.assert_close(load_file(tmp_path / "file"), tensors, atol=0, rtol=0)
    assert digest == hashlib.sha256((tmp_path / "file").read_bytes()).hexdigest()


def test_a_failed_write_is_an_os_error(tmp_path):
    with pytest.raises(OSError, match="No such file"):
        write_tensors(tmp_path / "absent" / "file", {"a": torch.ones(1)})


class Remote:
    """Stands in for a tensor elsewhere, and records the most bytes that were fetched and still held."""

    held = peak = 0

    def __init__(self, tensor):
        self._tensor, self.shape, self.copy_ = tensor, tensor.shape, tensor.copy_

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
        store.save(step, state(), [], keep=2)
    return store


@pytest.mark.parametrize(
    ("limit", "stems", "peak"),
    [
        (96, ["weights", "optimiser"], 96),
        (40, ["weights", *(f"optimiser-0000{n}-of-00003" for n in (1, 2, 3))], 48),
    ],
)
def test_one_shard_at_a_time_is_in_memory(tmp_path, monkeypatch, limit, stems, peak):
    monkeypatch.setattr(checkpoints, "SHARD_BYTES", limit)
    monkeypatch.setattr(Remote, "peak", 0)
    store, saved, loaded = Checkpoints(tmp_path), state(), state(torch.zeros)
    store.save(1, remote(saved), [], keep=1)
    assert Remote.peak == peak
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
