"""GPT-Neo and TinyStories: GPT-2 with no scale on its scores, and some local layers."""

from qkov.errors import LoadError
from qkov.loading.settings import Settings
from qkov.loading.tensors import Tensors
from qkov.model.config import Config, Scoring
from qkov.model.layout import MLP, Attention, Embedding, Stored, Unembedding

PREFIX = "transformer."


def read_config(settings: Settings) -> Config:
    n_layers = settings.get("num_hidden_layers", settings.get("num_layers", 24))
    n_heads = settings.get("num_attention_heads", settings.get("num_heads", 16))
    d_model, window = settings.get("hidden_size", 2048), settings.get("window_size", 256)
    kinds = _layer_kinds(settings, n_layers)
    return Config(
        n_layers=n_layers,
        n_heads=n_heads,
        n_kv_heads=n_heads,
        d_model=d_model,
        d_head=settings.head_size(d_model, n_heads),
        d_mlp=settings.get("intermediate_size", 4 * d_model),
        d_vocab=settings.get("vocab_size", 50257),
        n_ctx=settings.get("max_position_embeddings", 2048),
        scoring=tuple(Scoring(1.0, window=window if kind == "local" else None) for kind in kinds),
        positions="learned",
        norm="layer",
        norm_eps=settings.get("layer_norm_epsilon", 1e-5),
        activation=settings.activation("activation_function", "gelu_new"),
    )


def _layer_kinds(settings: Settings, n_layers: int) -> list[str]:
    if "attention_layers" in settings.values:
        kinds = settings.items("attention_layers", n_layers, str)
    else:
        runs = settings.values.get("attention_types", [[["global", "local"], 12]])
        try:
            kinds = [str(kind) for cycle, n_times in runs for kind in cycle * n_times]
        except (TypeError, ValueError):
            raise settings.unsupported("attention_types") from None
    if len(kinds) != n_layers or set(kinds) - {"global", "local"}:
        raise LoadError(
            f"The config's attention_types must make each of {n_layers} layers global or local."
        )
    return kinds


def read_weights(config: Config, settings: Settings, tensors: Tensors) -> Stored:
    d = config.d_model

    def attention(at: str) -> Attention:
        projections = tensors.projections(f"{at}.attn.attention.{{}}_proj", config, "o", out="out")
        return Attention(**tensors.norm(f"{at}.ln_1", config), **projections)

    def mlp(at: str) -> MLP:
        layers = tensors.two_layers(f"{at}.mlp.c_fc", f"{at}.mlp.c_proj", config)
        return MLP(**tensors.norm(f"{at}.ln_2", config), **layers)

    W_E = tensors.take("wte.weight", config.d_vocab, d)
    W_U = tensors.unembedding(W_E, settings.get("tie_word_embeddings", True))
    layers = [f"h.{layer}" for layer in range(config.n_layers)]
    return Stored(
        Embedding(W_E, tensors.take("wpe.weight", config.n_ctx, d)),
        [attention(at) for at in layers],
        [mlp(at) for at in layers],
        Unembedding(**tensors.norm("ln_f", config), W_U=W_U),
    )
