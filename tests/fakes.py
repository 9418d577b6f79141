"""A sampler and a learner whose model is a table of the next token's logits, for tests that are not about models.

They really sample and learn, and the optimiser has a state, so a run that loses or repeats a step still differs.
"""

import contextlib
import copy
import random

import torch
from safetensors.torch import save_file

from offbeat.algorithms import Tokens, entropy, exact_kl
from offbeat.learner import LossOutput, ReferenceStats, StepOutput
from offbeat.runs import checkpoints
from offbeat.samples import Sample


@contextlib.contextmanager
def start(config, tokenizer, others, on_tokens, check):
    """Takes the place of `offbeat.policy.starting.start`."""
    table = torch.randn(len(tokenizer), len(tokenizer), generator=torch.Generator().manual_seed(0)) / 2
    samplers = {role: FakeSampler(table, tokenizer.eos_token_id) for role in ("policy", *others)}
    yield (
        samplers,
        FakeLearner(table, check, tokenizer),
        {"device": "cpu", "dtype": "float32", "path": "plain"},
    )


class FakeSampler:
    tuned = False

    def __init__(self, table, end):
        self.table, self.end, self.requests = table, end, {}

    def load_weights(self, weights):
        assert not self.requests, "the weights changed under a request"
        self.table = weights

    def add(self, key, request):
        self.requests[key] = request

    def step(self):
        requests, self.requests = self.requests, {}
        return {key: self._group(request) for key, request in requests.items()}

    def _group(self, request):
        logprobs = (self.table / (request.temperature or 1e-6)).log_softmax(-1)
        bounds, logprobs, group = logprobs.exp().cumsum(-1).numpy(), logprobs.numpy(), []
        for draws in map(random.Random, request.seeds):
            last, ids, chosen = request.prompt_ids[-1], [], []
            while len(ids) < request.max_tokens and ids[-1:] != [self.end]:
                ids += draws.choices(range(len(bounds)), cum_weights=bounds[last].tolist())
                chosen.append(logprobs.item(last, ids[-1]))
                last = ids[-1]
            group.append(Sample(ids, chosen, truncated=last != self.end))
        return group

    def drawn(self, key):
        return []

    def abort(self, key):
        del self.requests[key]

    def interrupt(self):
        self.requests = {}
        return {}

    def sleep(self):
        """It has no cache to forget."""

    close = sleep


class FakeLearner:
    def __init__(self, table, check, tokenizer):
        self.tokenizer = tokenizer
        self.first, self.table, self.momentum = table, table.clone().requires_grad_(), torch.zeros_like(table)
        self.check, self.on_wait = check, lambda: None

    def _distributions(self, sample, reference=False):
        rows = (self.first if reference else self.table)[sample.input_ids[len(sample.prompt_ids) - 1 :]]
        return (rows / sample.temperature).log_softmax(-1)

    def _logprobs(self, sample, reference=False):
        chosen = self._distributions(sample, reference).gather(1, torch.tensor(sample.token_ids)[:, None])
        return chosen[:, 0] * torch.tensor(sample.loss_mask or True)

    def forward_backward(self, samples, loss):
        self.check()
        output, total = LossOutput(), 0 * self.table.sum()
        for one in samples:
            logp = self._logprobs(one)
            old, advantage, weight = (
                torch.tensor(values).expand_as(logp) * torch.tensor(one.loss_mask or True)
                for values in (one.old_logprobs or 0.0, one.advantage, one.weight)
            )
            weights = (0 * weight, weight) if one.loss == "nll" else (weight, 0 * weight)
            value, clipped = loss(Tokens(logp, old, advantage, *weights))
            total = total + value
            output.clipped_tokens += int(clipped.sum())
            output.logprobs.append(logp.tolist())
        total.backward()
        output.loss = total.item()
        return output

    @torch.no_grad()
    def optim_step(self, lr):
        gradient, self.table.grad = self.table.grad, None
        self.table -= 100 * lr * self.momentum.lerp_(gradient, 0.5)
        return StepOutput(gradient.norm().item(), skipped=False)

    def logprobs(self, samples, reference=False):
        return [self._logprobs(one, reference).tolist() for one in samples]

    def reference_stats(self, samples):
        pairs = [(one, self._distributions(one), self._distributions(one, reference=True)) for one in samples]
        return [
            ReferenceStats(exact_kl(now, then).tolist(), entropy(now).tolist(), self._logprobs(one).tolist())
            for one, now, then in pairs
        ]

    def weights(self, reference=False, merged=False):
        return self.first if reference else self.table.detach().clone()

    def tensors(self):
        return {"weights": {"table": self.table}, "optimiser": {"table/exp_avg": self.momentum}}

    def save(self, folder):
        return checkpoints.write_whole(folder, copy.deepcopy(self.tensors()))

    def load(self, folder, only_weights=False):
        checkpoints.read_into(folder, {"weights": {"table": self.table}} if only_weights else self.tensors())

    def save_model(self, folder):
        folder.mkdir(exist_ok=True)
        save_file({"table": self.table.detach()}, folder / "model.safetensors")
        self.tokenizer.save_pretrained(folder)
