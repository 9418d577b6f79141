"""Runs AdamW over the fp32 weights, with its learning rate and its state as named tensors."""

import math

import torch
from torch import Tensor, nn

from offbeat.config import Optim
from offbeat.models import gathered


def learning_rate(step: int, steps: int, optim: Optim) -> float:
    """Give a step's rate. Two warm-up steps of 6 and linear decay give ½, 1, 1, ¾, ½, ¼ of `lr`."""
    assert optim.lr is not None
    if step < optim.warmup_steps:
        return optim.lr * (step + 1) / optim.warmup_steps
    done = (step - optim.warmup_steps) / (steps - optim.warmup_steps)
    shares = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return optim.lr * shares[optim.decay]


class Optimiser:
    def __init__(self, parameters: dict[str, nn.Parameter], optim: Optim) -> None:
        self.parameters = parameters
        self.grad_clip = optim.grad_clip
        self.adamw = torch.optim.AdamW(
            parameters.values(), betas=(0.9, 0.999), weight_decay=optim.weight_decay, fused=True
        )
        # Allocated now, side by side, so that a model too large fails at once and every checkpoint is alike.
        self.state: dict[
            str, Tensor
        ] = {}  # these are the live tensors, so copying into them restores a checkpoint
        for name, parameter in parameters.items():
            for kind in ("step", "exp_avg", "exp_avg_sq"):
                zeros = (
                    torch.zeros((), device=parameter.device)
                    if kind == "step"
                    else torch.zeros_like(parameter)
                )
                self.state[f"{name}/{kind}"] = self.adamw.state[parameter][kind] = zeros

    def gradient_norm(self) -> Tensor:
        gradients = [p.grad for p in self.parameters.values() if p.grad is not None]
        return gathered(nn.utils.get_total_norm(gradients))

    def step(self, lr: float, norm: Tensor) -> None:
        if 0 < self.grad_clip < norm:
            nn.utils.clip_grads_with_norm_(list(self.parameters.values()), self.grad_clip, norm)
        self.adamw.param_groups[0]["lr"] = lr
        self.adamw.step()
