"""Llama and SmolLM2: RMS norms, grouped queries and gated MLPs."""

from torch import Tensor

from qkov.errors import UnsupportedError
from qkov.loading.settings import Settings
from qkov.loading.tensors import Tensors
from qkov.model.config import Config
from qkov.model.weights import MLP, Attention, Embedding, Stored, Unembedding

PREFIX = "model."


def read_config(settings: Settings) -> Config:
    n_layers = settings.get("num_hidden_layers", 32)
    n_heads = settings.get("num_attention_heads", 32)
    d_model = settings.get("hidden_size", 4096)
    d_head = settings.get("head_dim", d_model // n_heads)
    n_ctx = settings.get("max_position_embeddings", 2048)
    rotary = settings.rotary("rope_theta", "partial_rotary_factor", default_share=1.0)
    if rotary.share != 1:
        raise UnsupportedError(
            f"The config has partial_rotary_factor={rotary.share}, but Llama rotates whole heads."
        )
    return Config(
        n_layers=n_layers,
        n_heads=n_heads,
        n_kv_heads=settings.get("num_key_value_heads", n_heads),
        d_model=d_model,
        d_head=d_head,
        d_mlp=settings.get("intermediate_size", 11008),
        d_vocab=settings.get("vocab_size", 32000),
        n_ctx=n_ctx,
        score_scales=(d_head**-0.5,) * n_layers,
        positions="rotary",
        rotary_frequencies=rotary.frequencies(d_head, n_ctx),
        norm="rms",
        norm_eps=settings.get("rms_norm_eps", 1e-6),
        activation=settings.activation("hidden_act", "silu"),
    )


def read_weights(config: Config, settings: Settings, tensors: Tensors) -> Stored:
    d, d_head, d_mlp, take = config.d_model, config.d_head, config.d_mlp, tensors.take
    attention_is_biased = settings.get("attention_bias", False)
    mlp_is_biased = settings.get("mlp_bias", False)

    def projection(name: str, n_heads: int) -> tuple[Tensor, Tensor | None]:
        weight = take(f"{name}.weight", n_heads * d_head, d).view(n_heads, d_head, d).mT
        bias = tensors.take_if(attention_is_biased, f"{name}.bias", n_heads * d_head)
        return weight, None if bias is None else bias.view(n_heads, d_head)

    def attention(at: str) -> Attention:
        W_Q, b_Q = projection(f"{at}.self_attn.q_proj", config.n_heads)
        W_K, b_K = projection(f"{at}.self_attn.k_proj", config.n_kv_heads)
        W_V, b_V = projection(f"{at}.self_attn.v_proj", config.n_kv_heads)
        W_O = take(f"{at}.self_attn.o_proj.weight", d, config.n_heads * d_head)
        return Attention(
            **tensors.norm(f"{at}.input_layernorm", config),
            W_Q=W_Q,
            W_K=W_K,
            W_V=W_V,
            W_O=W_O.T.view(config.n_heads, d_head, d),
            b_Q=b_Q,
            b_K=b_K,
            b_V=b_V,
            b_O=tensors.take_if(attention_is_biased, f"{at}.self_attn.o_proj.bias", d),
        )

    def mlp(at: str) -> MLP:
        return MLP(
            **tensors.norm(f"{at}.post_attention_layernorm", config),
            W_gate=take(f"{at}.mlp.gate_proj.weight", d_mlp, d).T,
            W_in=take(f"{at}.mlp.up_proj.weight", d_mlp, d).T,
            W_out=take(f"{at}.mlp.down_proj.weight", d, d_mlp).T,
            b_gate=tensors.take_if(mlp_is_biased, f"{at}.mlp.gate_proj.bias", d_mlp),
            b_in=tensors.take_if(mlp_is_biased, f"{at}.mlp.up_proj.bias", d_mlp),
            b_out=tensors.take_if(mlp_is_biased, f"{at}.mlp.down_proj.bias", d),
        )

    W_E = take("embed_tokens.weight", config.d_vocab, d)
    W_U = tensors.unembedding(W_E, settings.get("tie_word_embeddings", False))
    layers = [f"layers.{layer}" for layer in range(config.n_layers)]
    return Stored(
        Embedding(W_E),
        [attention(at) for at in layers],
        [mlp(at) for at in layers],
        Unembedding(**tensors.norm("norm", config), W_U=W_U),
    )
