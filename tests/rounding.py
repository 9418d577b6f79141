"""How far rounding alone moves a gradient. That depends on the model and the CPU, so bounds are taken from it."""

import copy
import functools

import torch
from torch.nn.utils.rnn import pad_sequence


def in_float64(model):
    model = copy.deepcopy(model).double()
    for norm in model.modules():
        if type(norm).__name__ in ("LlamaRMSNorm", "Qwen2RMSNorm"):  # their own code narrows to fp32
            options = {"weight": norm.weight, "eps": norm.variance_epsilon}
            norm.forward = functools.partial(
                torch.nn.functional.rms_norm, normalized_shape=norm.weight.shape, **options
            )
    return model


def plain_gradient(model, samples):
    """REINFORCE's gradient through transformers' own forward pass, with each sample's log-probs."""
    rows = [torch.tensor(one.prompt_ids + one.token_ids) for one in samples]
    logits = model(pad_sequence(rows, batch_first=True)).logits  # no token sees the padding, which follows it
    logprobs = [
        own[len(one.prompt_ids) - 1 : len(row) - 1].log_softmax(-1)[range(len(one.token_ids)), one.token_ids]
        for one, row, own in zip(samples, rows, logits, strict=True)
    ]
    loss = sum(-one.advantage * one.weight * row.sum() for one, row in zip(samples, logprobs, strict=True))
    return torch.autograd.grad(loss, list(model.parameters())), logprobs


def distance(found, exact):
    norm = torch.nn.utils.get_total_norm
    return float(norm([norm(ours - theirs) for ours, theirs in zip(found, exact, strict=True)]) / norm(exact))


def rounding_error(model, samples):
    """The relative error of transformers' own gradient, in the model's type, against float64."""
    return distance(*(plain_gradient(one, samples)[0] for one in (model, in_float64(model))))
