"""A model's parameters, its optimisers, and one step of training."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from qkov.linalg.products import is_fast_at_bfloat16
from qkov.linalg.sampling import seeded
from qkov.model.model import Model
from qkov.model.rotary import geometric_frequencies
from qkov.processes import is_mine, n_processes, summed
from qkov.training.muon import Muon
from qkov.training.recipe import Recipe

_MUON_RATE = 0.02
# Strong weight decay makes a previous-token head form early. Kept up, it turns a second head into
# one that looks two back, and the circuit is no longer the paper's. But weak decay for long lets
# the weights grow until the heads fall apart.
_STRONG_DECAY, _WEAK_DECAY = 0.15, 0.03
_LEAST_STRONG_STEPS, _MOST_WEAK_STEPS = 1000, 1500
_ADAM_RATES = {"W_E": 0.12, "W_pos": 0.05, "W_U": 0.008, "b_U": 0.008, "smear": 0.02}
_ADAM_DECAYS = {"W_E": 0.02}
_WARM_UP_STEPS = 20
_DECAY_SHARE = 0.4  # of the steps, over which the rates fall to zero
_POSITION_AMPLITUDE, _POSITION_BASE = 1.4, 1000.0


class Learner:
    """Muon trains the layers' matrices, each held as [unit, d_model], and AdamW the rest."""

    def __init__(self, recipe: Recipe, counts: Int[Tensor, " vocab"], device: torch.device) -> None:
        self.recipe, self._device = recipe, device
        initial = _initial_parameters(recipe, counts)
        self.parameters = {name: p.to(device).requires_grad_() for name, p in initial.items()}
        adam = [
            {"params": [self.parameters[n]], "lr": r, "weight_decay": _ADAM_DECAYS.get(n, 0.0)}
            for n, r in _ADAM_RATES.items()
            if n in initial
        ]
        self._optimisers: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(adam, betas=(0.9, 0.99), fused=True)
        ]
        wants_half = recipe.precision == "auto" and is_fast_at_bfloat16(device)
        self._is_half = wants_half or recipe.precision == "bfloat16"
        if matrices := [p for name, p in self.parameters.items() if name not in _ADAM_RATES]:
            dtype = torch.bfloat16 if self._is_half else torch.float32
            self._optimisers.append(Muon(matrices, _MUON_RATE, dtype))
        self._rates = [group["lr"] for group in self._groups()]

    def tensors(self) -> dict[str, Tensor]:
        """The parameters as `Model.from_weights` takes them."""
        recipe = self.recipe
        tensors = {name: p for name, p in self.parameters.items() if name in _ADAM_RATES}
        tensors["W_U"] = tensors["W_U"].T
        for name in _matrix_names(recipe):
            stack = torch.stack([self.parameters[f"{name}.{i}"] for i in range(recipe.layers)])
            if name not in ("W_in", "W_out"):
                stack = stack.unflatten(1, (recipe.heads, recipe.d_head))
            tensors[name] = stack if name in ("W_O", "W_out") else stack.mT
        return tensors

    def step(self, ids: Int[Tensor, "window pos"], step: int) -> float:
        """Learn from one batch, which the processes share, and return its loss."""
        ids, n_steps = ids.to(self._device), self.recipe.steps
        share = min(1, (step + 1) / _WARM_UP_STEPS, (n_steps - step) / (_DECAY_SHARE * n_steps))
        for group, rate in zip(self._groups(), self._rates, strict=True):
            group["lr"] = rate * share * self.recipe.learning_rate
        is_late = step >= max(_LEAST_STRONG_STEPS, n_steps - _MOST_WEAK_STEPS)
        for muon in self._optimisers[1:]:
            muon.param_groups[0]["weight_decay"] = _WEAK_DECAY if is_late else _STRONG_DECAY
        mine = ids[[i for i in range(len(ids)) if is_mine(i)]]
        loss = (
            self._backward(mine, ids[:, 1:].numel())
            if len(mine)
            else torch.zeros((), device=self._device)
        )
        if n_processes() > 1:
            loss = self._sum_over_processes(loss)
        for optimiser in self._optimisers:
            optimiser.step()
            optimiser.zero_grad()
        return float(loss)

    def is_finite(self) -> bool:
        """Of the squares too, which a norm takes."""
        return all(p.detach().square().sum().isfinite() for p in self.parameters.values())

    def state(self) -> dict[str, Tensor]:
        """All that a resumed run needs to go on exactly as an unbroken one."""
        state = {name: p.detach().cpu() for name, p in self.parameters.items()}
        for i, optimiser in enumerate(self._optimisers):
            for index, buffers in optimiser.state_dict()["state"].items():
                state |= {f"{i}/{index}/{name}": t.cpu() for name, t in buffers.items()}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        saved = [optimiser.state_dict() for optimiser in self._optimisers]
        for key, tensor in state.items():
            if key in self.parameters:
                self.parameters[key].detach().copy_(tensor)
            else:
                i, index, name = key.split("/")
                saved[int(i)]["state"].setdefault(int(index), {})[name] = tensor.clone()
        for optimiser, content in zip(self._optimisers, saved, strict=True):
            optimiser.load_state_dict(content)

    def _backward(self, ids: Int[Tensor, "window pos"], n_tokens: int) -> Float[Tensor, ""]:
        """These windows' part of the mean loss over `n_tokens`, and of its gradient."""
        forward = Model.from_weights(**self.tensors(), **self.recipe.architecture).forward()
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._is_half):
            logits = forward.unembed(forward(ids)[:, :-1].flatten(0, 1))
        # The gradient of the loss is softmax − one-hot, so autograd need not pass over logits.
        gradient, at = logits.detach().softmax(1), (torch.arange(len(logits)), ids[:, 1:].flatten())
        loss = -gradient[at].float().log().sum() / n_tokens
        gradient[at] -= 1
        logits.backward(gradient.div_(n_tokens))
        return loss

    def _sum_over_processes(self, loss: Float[Tensor, ""]) -> Float[Tensor, ""]:
        """The gradients too, all in one message."""
        parameters = list(self.parameters.values())
        parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        total = summed(torch.cat([*(part.flatten() for part in parts), loss[None]]))
        for p, part in zip(
            parameters, total[:-1].split([p.numel() for p in parameters]), strict=True
        ):
            p.grad = part.view_as(p)
        return total[-1]

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimiser in self._optimisers for group in optimiser.param_groups]


def _matrix_names(recipe: Recipe) -> list[str]:
    names = ["W_Q", "W_K", "W_V", "W_O"] + ["W_in", "W_out"] * (recipe.d_mlp > 0)
    return names if recipe.layers else []


def _initial_parameters(recipe: Recipe, counts: Int[Tensor, " vocab"]) -> dict[str, Tensor]:
    """What writes starts at zero, so the model begins as the corpus's unigram distribution."""
    generator, d = seeded(recipe.seed), recipe.d_model
    log_counts = (counts + 1.0).log()
    parameters = {
        "W_E": torch.randn(len(counts), d, generator=generator),
        "W_U": torch.zeros(len(counts), d),
        "b_U": log_counts - log_counts.mean(),
    }
    if recipe.positions != "rotary":
        angles = torch.arange(recipe.context)[:, None] * geometric_frequencies(d, _POSITION_BASE)
        sinusoids = torch.cat([angles.sin(), angles.cos()], dim=1)[:, :d]
        parameters["W_pos"] = _POSITION_AMPLITUDE * sinusoids.contiguous()
    if recipe.smeared_keys and recipe.layers:
        parameters["smear"] = torch.zeros(recipe.layers, recipe.heads)
    for layer in range(recipe.layers):
        for name in _matrix_names(recipe):
            n_units = recipe.d_mlp if name in ("W_in", "W_out") else recipe.heads * recipe.d_head
            size = 0 if name in ("W_O", "W_out") else d**-0.5
            parameters[f"{name}.{layer}"] = size * torch.randn(n_units, d, generator=generator)
    return parameters
