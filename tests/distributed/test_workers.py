"""Placement, and a worker's own methods, neither of which needs a running Ray."""

import json
from pathlib import Path

import pytest
import tiny

from offbeat.config import LearnerSettings, ModelSettings
from offbeat.distributed import transfer
from offbeat.distributed.learner_worker import LearnerWorker
from offbeat.distributed.placement import worker_needs
from offbeat.errors import InputError


def needs(gpus, **cluster):
    config = tiny.config(device="auto", cluster={"address": "auto"} | cluster, rollout={"engine": "vllm"})
    return worker_needs(config.cluster, config.device, [{"CPU": 64, "GPU": count} for count in gpus])


def test_eight_gpus_hold_eight_learners_and_their_samplers_only_if_they_share():
    both = {"samplers": 2, "tensor_parallel": 4, "learners": 8}
    assert needs([8], **both, colocate=True) == needs([8, 8], **both) == {"CPU": 1, "GPU": 1}
    with pytest.raises(InputError, match=r"asks for 16 slots .* room for 8"):
        needs([8], **both)
    with pytest.raises(InputError, match=r"needs 2 sets .* on one machine, and there is room for 1"):
        needs([6, 2], **both, colocate=True)


def test_samplers_that_cannot_be_laid_out_are_refused():
    with pytest.raises(InputError, match=r"tensor_parallel needs rollout\.engine=vllm"):
        tiny.config(cluster={"tensor_parallel": 2})
    for cluster in ({"samplers": 3, "learners": 2}, {"tensor_parallel": 2, "learners": 3}):
        with pytest.raises(InputError, match=r"cluster\.learners must be"):
            needs([8], **cluster, colocate=True)


def test_an_adapter_names_its_base_as_the_run_does_though_the_base_was_sent(
    tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(transfer, "PIECE_BYTES", 1000)
    config, worker = tiny.config(model="/on/the/driver", lora={"rank": 2}, algorithm="grpo"), LearnerWorker(1)

    def send_model():
        for file, (size, _) in transfer.listing(tiny_model).items():
            for start in transfer.piece_starts(size):
                worker.take_piece(config.model, file, transfer.read_piece(Path(tiny_model, file), start))

    send_model()
    worker.load_model(ModelSettings.of(config), False)
    worker.start_learner("", 0, 1, LearnerSettings.of(config))
    send_model()
    for file, size in worker.save_model(None).items():
        for start in transfer.piece_starts(size):
            transfer.append_piece(tmp_path / file, worker.give_piece(file, start))
    worker.empty_outbox()
    assert (
        json.loads((tmp_path / "adapter_config.json").read_text())["base_model_name_or_path"] == config.model
    )
    assert not [file for file in tmp_path.iterdir() if b"/offbeat-" in file.read_bytes()]
