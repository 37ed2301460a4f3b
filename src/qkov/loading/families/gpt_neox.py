"""GPT-NeoX and Pythia. Each head's Q, K and V rows are stored together."""

from qkov.loading.rotary import read_rotary, rotary_settings
from qkov.loading.settings import Settings
from qkov.loading.tensors import Tensors
from qkov.model.config import Config, Scoring
from qkov.model.layout import MLP, Attention, Embedding, Stored, Unembedding

PREFIX = "gpt_neox."


def read_config(settings: Settings) -> Config:
    n_layers = settings.get("num_hidden_layers", 44)
    n_heads = settings.get("num_attention_heads", 64)
    d_model = settings.get("hidden_size", 6144)
    d_head = settings.head_size(d_model, n_heads)
    n_ctx = settings.get("max_position_embeddings", 2048)
    rotary = rotary_settings(settings, "rotary_emb_base", "rotary_pct", default_share=0.25)
    return Config(
        n_layers=n_layers,
        n_heads=n_heads,
        n_kv_heads=n_heads,
        d_model=d_model,
        d_head=d_head,
        d_mlp=settings.get("intermediate_size", 24576),
        d_vocab=settings.get("vocab_size", 50432),
        n_ctx=n_ctx,
        scoring=(Scoring(d_head**-0.5, read_rotary(rotary, d_head, n_ctx, is_whole=False)),)
        * n_layers,
        positions="rotary",
        norm="layer",
        norm_eps=settings.get("layer_norm_eps", 1e-5),
        activation=settings.activation("hidden_act", "gelu"),
        parallel=settings.get("use_parallel_residual", True),
    )


def read_weights(config: Config, settings: Settings, tensors: Tensors) -> Stored:
    d, n_heads, take = config.d_model, config.n_heads, tensors.take
    is_biased = settings.get("attention_bias", True)

    def attention(at: str) -> Attention:
        weight = take(f"{at}.attention.query_key_value.weight", 3 * d, d)
        bias = tensors.take_if(is_biased, f"{at}.attention.query_key_value.bias", 3 * d)
        W_Q, W_K, W_V = weight.view(n_heads, 3, -1, d).mT.unbind(1)
        b_Q, b_K, b_V = [None] * 3 if bias is None else bias.view(n_heads, 3, -1).unbind(1)
        return Attention(
            **tensors.norm(f"{at}.input_layernorm", config),
            W_Q=W_Q,
            W_K=W_K,
            W_V=W_V,
            W_O=take(f"{at}.attention.dense.weight", d, d).T.view(n_heads, -1, d),
            b_Q=b_Q,
            b_K=b_K,
            b_V=b_V,
            b_O=tensors.take_if(is_biased, f"{at}.attention.dense.bias", d),
        )

    def mlp(at: str) -> MLP:
        layers = tensors.two_layers(f"{at}.mlp.dense_h_to_4h", f"{at}.mlp.dense_4h_to_h", config)
        return MLP(**tensors.norm(f"{at}.post_attention_layernorm", config), **layers)

    W_E = take("embed_in.weight", config.d_vocab, d)
    # Files say embed_out; models in memory say lm_head.
    name = "lm_head.weight" if "lm_head.weight" in tensors else "embed_out.weight"
    W_U = tensors.unembedding(W_E, settings.get("tie_word_embeddings", False), name)
    layers = [f"layers.{layer}" for layer in range(config.n_layers)]
    return Stored(
        Embedding(W_E),
        [attention(at) for at in layers],
        [mlp(at) for at in layers],
        Unembedding(**tensors.norm("final_layer_norm", config), W_U=W_U),
    )
