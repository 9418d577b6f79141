"""What the sharding tests run, in their own process and in each of two children."""

import os
import random

import tiny
import torch
from torch import distributed

from offbeat.algorithms import Method
from offbeat.distributed.balancing import balance_samples
from offbeat.distributed.fsdp import ShardedLearner
from offbeat.learner import Learner
from offbeat.models import gathered, load_model, memory
from offbeat.records import TrainSample


def targets_of(groups):
    draws = random.Random(groups)
    return [
        TrainSample(
            [3 + group] * (2 + 9 * group),
            draws.choices(range(3, 40), k=size),
            [-3.7] * size,
            draws.gauss(),
            0.01,
        )
        for group in range(groups)
        for size in (1, 5, 30)
    ]


def work(config, rank=None):
    """A gradient; then steps with uneven shares, with nothing for one learner, and with nothing for either."""
    memory.LOGITS_PER_CHUNK["cpu"], usual = 4000, memory.LOGITS_PER_CHUNK["cpu"]
    kind = Learner if rank is None else ShardedLearner
    learner = kind(load_model(config, tiny.tokenizer()), Method(config.algorithm), config)
    learner.tune()
    policy = learner.policy

    def share(targets):
        return targets if rank is None else [targets[i] for i in balance_samples(targets, 2)[rank]]

    first = {name: weight.clone() for name, weight in policy.model.weights(merged=True)}
    loss = learner.accumulate(share(targets_of(3))).loss
    gradients = {name: gathered(p.grad).clone() for name, p in policy.parameters.items()}
    norms = []
    for step, groups in enumerate((3, 1, 0)):
        learner.reference_stats(share(targets_of(1)))
        norms.append(learner.step(share(targets_of(groups)), step).grad_norm)
    kl = [value for drift in learner.reference_stats(share(targets_of(1))) for value in drift.kl]
    memory.LOGITS_PER_CHUNK["cpu"] = usual
    return (
        policy.tuned,
        [*norms, loss],
        kl,
        gradients,
        dict(policy.model.weights(merged=True)),
        first,
    )


def join(file, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", store=distributed.FileStore(file, 2), rank=rank, world_size=2)
