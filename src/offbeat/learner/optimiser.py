"""Runs AdamW over the fp32 weights, with its learning rate and its state as named tensors."""

import functools
import math

import torch
from torch import Tensor, nn

from offbeat.config import Optim
from offbeat.models import gathered
from offbeat.models.quantisation import bitsandbytes

_BETAS, _EPS = (0.9, 0.999), 1e-8


def learning_rate(step: int, steps: int, optim: Optim) -> float:
    """Give a step's rate. Two warm-up steps of 6 and linear decay give ½, 1, 1, ¾, ½, ¼ of `lr`."""
    assert optim.lr is not None
    if step < optim.warmup_steps:
        return optim.lr * (step + 1) / optim.warmup_steps
    done = (step - optim.warmup_steps) / (steps - optim.warmup_steps)
    shares = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return optim.lr * shares[optim.decay]


class _Moments8Bit:
    """Holds one parameter's AdamW moments as bitsandbytes does: a byte each, and a scale for each block."""

    BLOCK = 256

    def __init__(self, parameter: nn.Parameter) -> None:
        self.parameter, size, device = parameter, parameter.numel(), parameter.device
        self.state = {"step": torch.zeros(())}
        for moment in ("exp_avg", "exp_avg_sq"):
            self.state[f"{moment}_codes"] = torch.zeros(size, dtype=torch.uint8, device=device)
            self.state[f"{moment}_scales"] = torch.zeros(math.ceil(size / self.BLOCK), device=device)

    @torch.no_grad()
    def step(self, lr: float, weight_decay: float) -> None:
        assert self.parameter.grad is not None
        weight, state = self.parameter.view(-1), self.state
        step, levels = int(state["step"].add_(1)), _moment_levels(weight.device)
        # On a CPU the library unpacks all that it is given, so it gets pieces that fit in the cache.
        size = 2**18 if weight.is_cpu else 2**30
        per_weight = self.parameter.grad.flatten(), weight, state["exp_avg_codes"], state["exp_avg_sq_codes"]
        pieces = [tensor.split(size) for tensor in per_weight]
        pieces += [state[key].split(size // self.BLOCK) for key in ("exp_avg_scales", "exp_avg_sq_scales")]
        for *tensors, first_scales, second_scales in zip(*pieces, strict=True):
            bitsandbytes().functional.optimizer_update_8bit_blockwise(
                "adam",
                *tensors,
                *_BETAS,
                0.0,
                0.0,
                _EPS,
                step,
                lr,
                *levels,
                first_scales,
                second_scales,
                weight_decay,
            )


@functools.cache
def _moment_levels(device: torch.device) -> list[Tensor]:
    """Give the values of the codes for the first moment, which has a sign, and for the second."""
    return [bitsandbytes().functional.create_dynamic_map(signed).to(device) for signed in (True, False)]


class Optimiser:
    def __init__(self, parameters: dict[str, nn.Parameter], optim: Optim) -> None:
        self.parameters = parameters
        self.grad_clip = optim.grad_clip
        # Small tensors, such as norms and biases, would save nothing and keep fp32 moments.
        narrow = {n: p for n, p in parameters.items() if optim.name == "adamw-8bit" and p.numel() >= 4096}
        wide = {name: parameter for name, parameter in parameters.items() if name not in narrow}
        self.adamw = torch.optim.AdamW(
            [{"params": list(wide.values())}],
            betas=_BETAS,
            eps=_EPS,
            weight_decay=optim.weight_decay,
            fused=True,
        )
        self.narrow = {name: _Moments8Bit(parameter) for name, parameter in narrow.items()}
        # Allocated now, side by side, so that a model too large fails at once and every checkpoint is alike.
        # These are the live tensors, so copying into them restores a checkpoint.
        self.state = {
            f"{name}/{kind}": t for name, one in self.narrow.items() for kind, t in one.state.items()
        }
        for name, parameter in wide.items():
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
        for moments in self.narrow.values():
            moments.step(lr, self.adamw.defaults["weight_decay"])
