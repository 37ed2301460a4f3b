"""A user's own experiment: a forward pass with reads and edits."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from numbers import Real

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from qkov.errors import InputError, check_choice, check_fits, check_index
from qkov.model.config import Config
from qkov.model.forward import Forward, hidden_keys
from qkov.model.hooks import SITES, Hook, Place, layers_of
from qkov.model.loss import mean_loss
from qkov.text.batch import Batch

Address = str | tuple[str, int] | tuple[str, int, int]
Edit = Callable[[Tensor], Tensor | None] | Tensor | float | int

_FOR_HIDDEN_KEYS = {"scores": -torch.inf, "pattern": 0.0}


@dataclass(frozen=True)
class _Selection:
    """What an address names: "pattern" every layer, "pattern.5" one, "pattern.5.1" one head."""

    site: str
    layers: range
    is_one_layer: bool
    head: int | None

    @classmethod
    def parse(cls, address: Address, config: Config) -> _Selection:
        given: object = address.split(".") if isinstance(address, str) else address
        site, *parts = given if isinstance(given, tuple | list) and given else [address]
        check_choice("The site", site, SITES)
        layers = layers_of(str(site), config)
        has_heads = " head " in SITES[str(site)]
        numbers = [int(str(part)) for part in parts if str(part).removeprefix("-").isdecimal()]
        if len(numbers) != len(parts) or len(numbers) > 1 + has_heads:
            forms = f"{site}, {site}.LAYER" + f" or {site}.LAYER.HEAD" * has_heads
            raise InputError(f"Cannot read the address {address!r}. Write {forms}.")
        if not layers:
            raise InputError(f"This model has no {site}.")
        if site == "final_scale" and numbers:
            raise InputError("final_scale belongs to no layer. Write it alone.")
        if numbers:
            layer = check_index(f"The {site} layer", numbers[0], len(layers))
            layers = range(layer, layer + 1)
        head = check_index("Head", numbers[1], config.n_heads) if len(numbers) == 2 else None
        return cls(str(site), layers, bool(numbers) or site == "final_scale", head)


class Run:
    """What `model.run` saw. Index it with an address that `keep` covered."""

    def __init__(
        self,
        forward: Forward,
        batch: Batch,
        keep: Address | Iterable[Address],
        edit: Mapping[Address, Edit],
    ) -> None:
        self._forward, self._batch = forward, batch
        self._kept: dict[tuple[Place, int | None], Tensor] = {}
        if not isinstance(edit, Mapping):
            raise InputError('edit maps addresses to changes, as in {"head_out.5.1": 0}.')
        for address, change in edit.items():
            at = _Selection.parse(address, forward.config)
            forward.hooks.add(at.site, at.layers, _editor(change, at, address, forward.config))
        kept = [_Selection.parse(address, forward.config) for address in _addresses(keep)]
        check_fits(
            sum(self._n_numbers(at) for at in kept),
            "The kept activations",
            "Keep fewer layers or heads, or run fewer texts at once.",
        )
        for at in kept:
            forward.hooks.add(at.site, at.layers, self._keeper(at))
        self._final = forward(batch.ids)

    def __repr__(self) -> str:
        sites = dict.fromkeys(site for (site, _), _ in self._kept)
        return f"Run(ids={list(self.ids.shape)}, kept={list(sites)})"

    def __getitem__(self, address: Address) -> Tensor:
        """One activation, or without a layer all of them, stacked on a new first axis."""
        at = _Selection.parse(address, self._forward.config)
        layers = [self._lookup((at.site, layer), at.head, address) for layer in at.layers]
        return layers[0] if at.is_one_layer else torch.stack(layers)

    def __contains__(self, address: Address) -> bool:
        at = _Selection.parse(address, self._forward.config)
        return all(
            ((at.site, layer), at.head) in self._kept or ((at.site, layer), None) in self._kept
            for layer in at.layers
        )

    @property
    def ids(self) -> Int[Tensor, "batch pos"]:
        return self._batch.ids

    @property
    def lengths(self) -> Int[Tensor, " batch"]:
        """Each text's own length. Positions past it are padding."""
        return self._batch.lengths

    @cached_property
    def logits(self) -> Float[Tensor, "batch pos vocab"]:
        check_logits_fit(self.ids, self._forward.config)
        return self._forward.unembed(self._final)

    @cached_property
    def loss(self) -> Float[Tensor, ""]:
        """The mean over all predicted tokens, in nats."""
        return mean_loss(self._forward, self._final, self._batch)

    def _keeper(self, at: _Selection) -> Hook:
        def keep(x: Tensor, layer: int) -> None:
            self._kept[(at.site, layer), at.head] = x if at.head is None else x[:, at.head].clone()

        return keep

    def _lookup(self, place: Place, head: int | None, address: Address) -> Tensor:
        if (place, head) in self._kept:
            return self._kept[place, head]
        if (place, None) in self._kept:
            return self._kept[place, None][:, head]
        raise InputError(f"This run did not keep {address!r}. Name it in keep=.")

    def _n_numbers(self, at: _Selection) -> int:
        config, (n_texts, n_positions) = self._forward.config, self.ids.shape
        sizes = vars(config) | dict.fromkeys(["pos", "query", "key"], n_positions)
        sizes |= {"batch": n_texts, "head": config.n_heads if at.head is None else 1, "1": 1}
        return len(at.layers) * int(prod(sizes[axis] for axis in SITES[at.site].split()))


def check_logits_fit(ids: Int[Tensor, "batch pos"], config: Config) -> None:
    instead = "Run fewer texts at once, or for the loss use model.run(text).loss."
    check_fits(ids.numel() * config.d_vocab, "The logits", instead)


def _addresses(keep: Address | Iterable[Address]) -> Iterable[Address]:
    match keep:
        case str() | (str(), int(), *_):
            return [keep]  # type: ignore[list-item]
    return keep if isinstance(keep, Iterable) else [keep]


def _editor(change: Edit, selection: _Selection, address: Address, config: Config) -> Hook:
    if not (callable(change) or isinstance(change, Tensor | np.ndarray | Real)):
        raise InputError(f"An edit is a number, a tensor or a function, got {change!r:.80}.")
    at = slice(None) if selection.head is None else selection.head

    def edit(x: Tensor, layer: int) -> Tensor:
        part = x[:, at].clone()  # the user's function may write in place and return nothing
        new = change(part) if callable(change) else change
        new = torch.as_tensor(part if new is None else new, dtype=x.dtype, device=x.device)
        edited = x.clone()
        try:
            edited[:, at] = new
        except RuntimeError:
            raise InputError(
                f"The edit of {address!r} has shape {list(new.shape)}, "
                f"but the activation has shape {list(part.shape)}."
            ) from None
        if selection.site in _FOR_HIDDEN_KEYS:  # no edit lets a query see the future, or padding
            positions = torch.arange(x.shape[-1], device=x.device)
            is_hidden = hidden_keys(positions, positions, config.reach(layer))
            return edited.masked_fill(is_hidden, _FOR_HIDDEN_KEYS[selection.site])
        return edited

    return edit
