"""What the sharding tests run, in their own process and in each of two children."""

import os
import random

import tiny
import torch
from torch import distributed

from offbeat.algorithms import Method
from offbeat.distributed.dealing import deal_targets
from offbeat.distributed.sharding import ShardedLearner, ShardedPolicy
from offbeat.inference.self_check import choose_path
from offbeat.learner import Learner
from offbeat.models import Policy, gathered, load_policy, memory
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
    policy = load_policy(config, tiny.tokenizer(), kind=Policy if rank is None else ShardedPolicy)
    choose_path(policy, config, samples=False)
    policy.remember_start()
    learner = (Learner if rank is None else ShardedLearner)(policy, Method(config.algorithm), config)

    def share(targets):
        return targets if rank is None else [targets[i] for i in deal_targets(targets, 2)[rank]]

    first = {name: weight.clone() for name, weight in policy.merged_weights()}
    loss = learner.accumulate(share(targets_of(3))).loss
    gradients = {name: gathered(p.grad).clone() for name, p in policy.parameters.items()}
    norms = []
    for step, groups in enumerate((3, 1, 0)):
        learner.drift(share(targets_of(1)))
        norms.append(learner.step(share(targets_of(groups)), step).grad_norm)
    kl = [value for drift in learner.drift(share(targets_of(1))) for value in drift.kl]
    memory.LOGITS_PER_CHUNK["cpu"] = usual
    return (
        policy.tuned,
        [*norms, loss],
        kl,
        gradients,
        dict(policy.merged_weights()),
        first,
    )


def join(file, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", store=distributed.FileStore(file, 2), rank=rank, world_size=2)
