"""Checking qkov's forward pass against that of `transformers`, on the user's own model."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from qkov.activations.frozen import check_patterns_fit
from qkov.errors import InputError, LoadError, QkovError, check_at_least
from qkov.linalg.sampling import seeded
from qkov.loading.load import load
from qkov.model.model import Model
from qkov.results import Result, result
from qkov.text.batch import Text
from qkov.views.table import Table

_SENTENCE = "After John and Mary went to the café, John gave 2 bottles of milk to"
_N_TOKENS = 64


@result
class Verification(Result):
    """Each row is a quantity, our largest error against float64, and the most that is allowed."""

    model: str
    rows: list[tuple[str, float, float]]
    n_tokens: int
    untested: list[str]
    version: str

    @property
    def holds(self) -> bool:
        return all(error <= allowed for _, error, allowed in self.rows)

    def table(self) -> Table:
        rows = [(*row, row[1] <= row[2]) for row in self.rows]
        title = f"{self.model} against transformers {self.version}"
        return Table.of_rows(title, ["quantity", "error", "allowed", "holds"], rows)

    def summary(self, n_rows: int) -> list[Table]:
        table = self.table()
        rows = [
            (n, f"{e:.1e}", f"{a:.1e}", "holds" if ok else "FAILS") for n, e, a, ok in table.rows
        ]
        return [Table.of_rows(table.title, [*list(table.columns)[:-1], "verdict"], rows)]

    def notes(self) -> list[str]:
        return [
            f"The largest errors over {self.n_tokens:,} tokens, against transformers in float64. "
            "Allowed is 1e-4 plus five times its own error in float32.",
            *self.untested,
        ]


@torch.no_grad()
def verify(
    source: str | os.PathLike[str],
    text: Text | None = None,
    *,
    n_tokens: int | None = None,
    revision: str | None = None,
    device: str | torch.device = "cpu",
) -> Verification:
    """Compare logits and patterns on a text, or on a sentence and random tokens, 64 in all.

    It needs `transformers`, and four bytes of memory for each weight.
    """
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"verify takes a hub id or a folder, got {type(source).__name__}.")
    if text is not None and n_tokens is not None:
        raise InputError("Give a text or a number of tokens, not both.")
    model = load(source, revision=revision, device=device)
    ids = _default_ids(model, n_tokens) if text is None else model.one_text(text)
    check_patterns_fit(model, ids.shape)
    reference, version = _reference(model.name, revision)
    single = _outputs(reference, ids)
    with _in_float64(reference):
        double = _outputs(reference, ids)
    ours = {"logits": model(ids)}
    if model.layers:
        ours["patterns"] = model.run(ids, keep="pattern")["pattern"]

    def error(outputs: dict[str, Tensor], name: str) -> float:
        return float((outputs[name].cpu() - double[name]).abs().max())

    return Verification(
        model=model.name,
        rows=[(name, error(ours, name), 1e-4 + 5 * error(single, name)) for name in ours],
        n_tokens=len(ids),
        untested=_untested(model, len(ids)),
        version=version,
    )


def _default_ids(model: Model, n_tokens: int | None) -> Int[Tensor, " pos"]:
    n_tokens = min(_N_TOKENS, model.config.n_ctx) if n_tokens is None else n_tokens
    check_at_least("The number of tokens", n_tokens, 1)
    if n_tokens > model.config.n_ctx:
        raise InputError(f"The context holds {model.config.n_ctx:,} tokens, not {n_tokens:,}.")
    vocabulary, ids = model.vocabulary, [model.vocabulary.resting_id]
    ids += vocabulary.encode([_SENTENCE])[0] if vocabulary.tokenizer else []
    ids += torch.randint(vocabulary.size, (n_tokens,), generator=seeded(0)).tolist()
    return model.one_text(ids[:n_tokens])


def _reference(name: str, revision: str | None) -> tuple[torch.nn.Module, str]:
    try:
        import transformers
    except ImportError:
        raise QkovError("verify needs transformers. Run: pip install transformers") from None
    options: dict[str, Any] = {"attn_implementation": "eager", "trust_remote_code": False}
    try:
        reference = transformers.AutoModelForCausalLM.from_pretrained(
            name, revision=revision, dtype=torch.float32, **options
        )
    except Exception as error:  # transformers raises many unrelated kinds
        reason = " ".join(str(error).split())
        raise LoadError(
            f"transformers cannot load {name} to compare with: {reason:.200}"
        ) from error
    return reference, transformers.__version__


def _outputs(reference: torch.nn.Module, ids: Int[Tensor, " pos"]) -> dict[str, Tensor]:
    output = reference(ids[None].cpu(), output_attentions=True, use_cache=False)
    patterns = {"patterns": torch.stack(output.attentions)} if output.attentions else {}
    return {"logits": output.logits} | patterns


@contextmanager
def _in_float64(reference: torch.nn.Module) -> Iterator[None]:
    """Widens one module at a time, since the whole model may not fit twice."""

    def cast(dtype: torch.dtype) -> Any:
        def hook(module: torch.nn.Module, *_: Any) -> None:
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.to(dtype)

        return hook

    with ExitStack() as hooks:
        for module in reference.modules():
            hooks.enter_context(module.register_forward_pre_hook(cast(torch.float64)))
            hooks.enter_context(module.register_forward_hook(cast(torch.float32)))
        yield


def _untested(model: Model, n_tokens: int) -> list[str]:
    config = model.config
    limits = {
        "the sliding window": min(map(config.reach, model.layers), default=config.n_ctx),
        "LongRoPE's short context": config.longest_short_text,
    }
    return [
        f"The text stays within {name} of {limit:,} tokens. Ask for more to check beyond it."
        for name, limit in limits.items()
        if n_tokens <= limit < config.n_ctx
    ]
