"""GPT-2. Its matrices are stored [in, out], with Q, K and V side by side."""

from qkov.loading.settings import Settings
from qkov.loading.tensors import Tensors
from qkov.model.config import Config, Scoring
from qkov.model.layout import MLP, Attention, Embedding, Stored, Unembedding

PREFIX = "transformer."


def read_config(settings: Settings) -> Config:
    def size(key: str, alias: str, default: int) -> int:
        return settings.get(alias, settings.get(key, default))

    n_layers, n_heads = (
        size("n_layer", "num_hidden_layers", 12),
        size("n_head", "num_attention_heads", 12),
    )
    d_model = size("n_embd", "hidden_size", 768)
    d_head = settings.head_size(d_model, n_heads)
    scale = d_head**-0.5 if settings.get("scale_attn_weights", True) else 1.0
    by_depth = settings.get("scale_attn_by_inverse_layer_idx", False)
    return Config(
        n_layers=n_layers,
        n_heads=n_heads,
        n_kv_heads=n_heads,
        d_model=d_model,
        d_head=d_head,
        d_mlp=settings.get("n_inner", 4 * d_model),
        d_vocab=settings.get("vocab_size", 50257),
        n_ctx=size("n_positions", "max_position_embeddings", 1024),
        scoring=tuple(Scoring(scale / (i + 1 if by_depth else 1)) for i in range(n_layers)),
        positions="learned",
        norm="layer",
        norm_eps=settings.get("layer_norm_epsilon", 1e-5),
        activation=settings.activation("activation_function", "gelu_new"),
    )


def read_weights(config: Config, settings: Settings, tensors: Tensors) -> Stored:
    d, heads, take = config.d_model, (config.n_heads, config.d_head), tensors.take

    def attention(at: str) -> Attention:
        W_Q, W_K, W_V = (
            take(f"{at}.attn.c_attn.weight", d, 3 * d).view(d, 3, *heads).permute(1, 2, 0, 3)
        )
        b_Q, b_K, b_V = take(f"{at}.attn.c_attn.bias", 3 * d).view(3, *heads)
        return Attention(
            **tensors.norm(f"{at}.ln_1", config),
            W_Q=W_Q,
            W_K=W_K,
            W_V=W_V,
            W_O=take(f"{at}.attn.c_proj.weight", d, d).view(*heads, d),
            b_Q=b_Q,
            b_K=b_K,
            b_V=b_V,
            b_O=take(f"{at}.attn.c_proj.bias", d),
        )

    def mlp(at: str) -> MLP:
        return MLP(
            **tensors.norm(f"{at}.ln_2", config),
            W_in=take(f"{at}.mlp.c_fc.weight", d, config.d_mlp),
            b_in=take(f"{at}.mlp.c_fc.bias", config.d_mlp),
            W_out=take(f"{at}.mlp.c_proj.weight", config.d_mlp, d),
            b_out=take(f"{at}.mlp.c_proj.bias", d),
        )

    W_E = take("wte.weight", config.d_vocab, d)
    W_U = tensors.unembedding(W_E, settings.get("tie_word_embeddings", True))
    layers = [f"h.{layer}" for layer in range(config.n_layers)]
    return Stored(
        Embedding(W_E, take("wpe.weight", config.n_ctx, d)),
        [attention(at) for at in layers],
        [mlp(at) for at in layers],
        Unembedding(**tensors.norm("ln_f", config), W_U=W_U),
    )
