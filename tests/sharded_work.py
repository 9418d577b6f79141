"""What the sharding tests run, in their own process and in each of two children."""

import itertools
import random

import tiny
import torch

from offbeat.algorithms import Objective
from offbeat.config import LearnerSettings, ModelSettings
from offbeat.distributed import broadcast
from offbeat.distributed.balancing import balance_samples
from offbeat.distributed.fsdp import ShardedLearner
from offbeat.distributed.rendezvous import join_learners, join_store
from offbeat.learner import LocalLearner
from offbeat.models import gathered, load_model, memory
from offbeat.runs import checkpoints
from offbeat.samples import TrainSample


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
    kind = LocalLearner if rank is None else ShardedLearner
    learner = kind(load_model(ModelSettings.of(config), tiny.tokenizer()), LearnerSettings.of(config))
    learner.tune()
    policy, objective = learner.policy, Objective(config.algorithm)

    def share(targets):
        return targets if rank is None else [targets[i] for i in balance_samples(targets, 2)[rank]]

    first = {name: weight.clone() for name, weight in policy.model.weights(merged=True)}
    loss = learner.forward_backward(share(targets_of(3)), objective.loss).loss
    gradients = {name: gathered(p.grad).clone() for name, p in policy.parameters.items()}
    norms = []
    learner.zero_grad()
    for groups in (3, 1, 0):
        learner.reference_stats(share(targets_of(1)))
        learner.forward_backward(share(targets_of(groups)), objective.loss)
        norms.append(learner.optim_step(config.optim.lr).grad_norm)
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


def copy_checkpoint(config, source, target, shard_bytes):
    """Each learner reads its own rows, and writes them again. It gives its files' digests, or the error."""
    checkpoints.SHARD_BYTES = shard_bytes
    learner = ShardedLearner(
        load_model(ModelSettings.of(config), tiny.tokenizer()), LearnerSettings.of(config)
    )
    learner.load(source)
    return learner.save(target).result()


def odd_weights():
    matrix = torch.arange(600.0).view(20, 30)
    odd = {"three": matrix[0, :3].bfloat16(), "turned": matrix[:4, :5].T, "scalar": torch.tensor(7)}
    return odd | {"large": matrix, "empty": matrix[:0], "last": matrix[1].bfloat16()}


def broadcast_weights(file, name, rank, wanted=None):
    """The second member leaves once it has the `wanted` first tensors."""
    broadcast.BUCKET_BYTES = 256
    layouts, buckets = zip(*broadcast.to_buckets(odd_weights().items()), strict=True)
    channel = broadcast.Channel(join_store(file), name, rank, 2, "cpu")
    try:
        if rank:
            return dict(itertools.islice(channel.receive(layouts), wanted))
        channel.send(buckets)
        return [list(layout.tensors) for layout in layouts]
    finally:
        channel.close()


def join(file, rank):
    torch.set_num_threads(1)
    join_learners(join_store(file), rank, 2, "cpu")
