"""TransformerLens's own models, such as NeelNanda/Attn_Only_2L512W_C4_Code.

Up to version 3 it stores qkov's layout. From version 4 it stores `torch.nn.Linear` matrices.
"""

from typing import Any

from qkov.loading.settings import Settings
from qkov.loading.tensors import Tensors
from qkov.model.config import Config, NormKind, Positions, Scoring
from qkov.model.layout import MLP, Attention, Embedding, Stored, Unembedding

PREFIX = ""

_NORMS: dict[str, NormKind] = {
    "LN": "layer",
    "LNPRE": "layer",
    "RMS": "rms",
    "RMSPRE": "rms",
    "NONE": "none",
}
_POSITIONS: dict[str, Positions] = {"standard": "learned", "shortformer": "shortformer"}
_USUAL = {  # of the settings that change the maths, the only values that are implemented
    "architecture": ("neel", "TransformerLensNative"),
    "attention_dir": ("causal",),
    "attn_scores_soft_cap": (-1, 0),
    "output_logits_soft_cap": (-1, 0),
    "use_attn_scale": (True,),
}
_UNSET = (
    "gated_mlp",
    "num_experts",
    "parallel_attn_mlp",
    "post_embedding_ln",
    "rmsnorm_uses_offset",
    "scale_attn_by_inverse_layer_idx",
    "scale_embedding",
    "use_local_attn",
    "use_normalization_before_and_after",
    "use_qk_norm",
)
_CURE = "If the model came from Hugging Face, load the original."


def describes(values: dict[str, Any]) -> bool:
    """Its configs name no model_type."""
    return "model_type" not in values and {"n_layers", "d_model", "d_head"} <= values.keys()


def read_config(settings: Settings) -> Config:
    for key, usual in _USUAL.items():
        if settings.values.get(key, usual[0]) not in usual:
            raise settings.unsupported(key, _CURE)
    settings.refuse_other_maths(*_UNSET)
    norm = _NORMS[_norm_name(settings)]
    if norm != "rms":
        settings.refuse_other_maths("final_rms")
    shortformer = "shortformer" if settings.get("shortformer_pos", False) else "standard"
    if (positions := settings.get("positional_embedding_type", shortformer)) not in _POSITIONS:
        raise settings.unsupported("positional_embedding_type", _CURE)

    n_layers, d_model, d_head = (settings.get(key, 0) for key in ("n_layers", "d_model", "d_head"))
    n_heads = settings.get("n_heads", d_model // d_head)
    has_mlps = not settings.get("attn_only", False)
    has_own_scale = settings.values.get("attn_scale", -1) != -1
    divisor = settings.get("attn_scale", 1.0) if has_own_scale else d_head**0.5
    return Config(
        n_layers=n_layers,
        n_heads=n_heads,
        n_kv_heads=settings.get("n_key_value_heads", n_heads),
        d_model=d_model,
        d_head=d_head,
        d_mlp=settings.get("d_mlp", 4 * d_model) if has_mlps else 0,
        d_vocab=settings.get("d_vocab", 0),
        n_ctx=settings.get("n_ctx", 0),
        scoring=(Scoring(1 / divisor),) * n_layers,
        positions=_POSITIONS[positions],
        norm=norm,
        norm_eps=settings.get("eps", settings.get("ln_eps", 1e-5)),
        activation=settings.activation("act_fn", "gelu") if has_mlps else "gelu",
    )


def _norm_name(settings: Settings) -> str:
    settings.assume(normalization_type="LN")
    key = "normalization" if settings.mentions("normalization") else "normalization_type"
    if (name := settings.get(key, "none").upper()) not in _NORMS:
        raise settings.unsupported(key)
    return name


def read_weights(config: Config, settings: Settings, tensors: Tensors) -> Stored:
    d, d_vocab, take = config.d_model, config.d_vocab, tensors.take
    is_linear = "embed.weight" in tensors
    tensors.rename(r"\.w$|\.W_E$|\.W_pos$", ".weight")
    tensors.rename(r"\.b$|\.b_U$", ".bias")
    tensors.rename(r"\._(?=[Wb]_[KV]$)", ".")  # under grouped queries
    tensors.drop(r".*\.attn\.(mask|IGNORE)")
    has_gains = _norm_name(settings) in ("LN", "RMS")  # the others have been folded

    def norm(name: str) -> dict[str, Any]:
        return tensors.norm(name, config) if has_gains else {}

    def named(at: str, **shapes: tuple[int, ...]) -> dict[str, Any]:
        return {name: take(f"{at}.{name}", *shape) for name, shape in shapes.items()}

    def attention(at: str) -> dict[str, Any]:
        if is_linear:
            return tensors.projections(f"{at}.{{}}", config, "qkvo")
        weights = named(at, W_O=(config.n_heads, config.d_head, d), b_O=(d,))
        for side, n in {
            "Q": config.n_heads,
            "K": config.n_kv_heads,
            "V": config.n_kv_heads,
        }.items():
            shapes = {f"W_{side}": (n, d, config.d_head), f"b_{side}": (n, config.d_head)}
            weights |= named(at, **shapes)
        return weights

    def mlp(at: str) -> dict[str, Any]:
        if is_linear:
            return tensors.two_layers(f"{at}.in", f"{at}.out", config)
        n = config.d_mlp
        return named(at, W_in=(d, n), b_in=(n,), W_out=(n, d), b_out=(d,))

    W_U = take("unembed.weight", d_vocab, d).T if is_linear else take("unembed.W_U", d, d_vocab)
    b_U = tensors.take_if("unembed.bias" in tensors, "unembed.bias", d_vocab)
    layers = [f"blocks.{layer}" for layer in range(config.n_layers)]
    return Stored(
        Embedding(take("embed.weight", d_vocab, d), take("pos_embed.weight", config.n_ctx, d)),
        [Attention(**norm(f"{at}.ln1"), **attention(f"{at}.attn")) for at in layers],
        [MLP(**norm(f"{at}.ln2"), **mlp(f"{at}.mlp")) for at in layers if config.d_mlp],
        Unembedding(**norm("ln_final"), W_U=W_U, b_U=b_U),
    )
