"""Small models for the tests."""

from copy import deepcopy

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import qkov

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

SHARED = {
    "vocab_size": 50,
    "hidden_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "max_position_embeddings": 40,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
LLAMA = {"intermediate_size": 20, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
GROUPED = {"intermediate_size": 20, "num_attention_heads": 14, "num_key_value_heads": 2}
GROUPED |= {"hidden_size": 28, "head_dim": 6, "pad_token_id": 0}
SLIDING = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
GEMMA = GROUPED | {"sliding_window": 4, "query_pre_attn_scalar": 3, "attention_bias": True}
GEMMA |= {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
BY_LAYER = {
    "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [3.0, 7.0]}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 9.0, "beta_fast": 2.0}
CONFIGS = {
    "gpt2": ("gpt2", {}),
    "neox": ("gpt_neox", {"intermediate_size": 20, "rotary_pct": 0.5}),
    "llama": ("llama", LLAMA | {"attention_bias": True, "mlp_bias": True}),
    "gpt2-by-depth": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 10}),
    "gpt2-unscaled": ("gpt2", {"scale_attn_weights": False, "activation_function": "relu"}),
    "gpt2-untied": ("gpt2", {"tie_word_embeddings": False, "layer_norm_epsilon": 0.1}),
    "neox-serial": (
        "gpt_neox",
        {"intermediate_size": 20, "use_parallel_residual": False, "attention_bias": False},
    ),
    "llama-3": ("llama", LLAMA | {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "llama-linear": ("llama", LLAMA | {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    "llama-dynamic": (
        "llama",
        LLAMA | {"rope_parameters": {"rope_type": "dynamic", "factor": 3.0}},
    ),
    "neo": (
        "gpt_neo",
        {"attention_types": [[["global"], 1], [["local"], 2]], "window_size": 4, "num_layers": 3},
    ),
    "mistral": ("mistral", GROUPED | {"sliding_window": 4}),
    "mistral-unbounded": ("mistral", GROUPED | {"sliding_window": None}),
    "qwen2": ("qwen2", GROUPED | SLIDING),
    "qwen2-yarn": ("qwen2", GROUPED | {"rope_parameters": YARN, "sliding_window": 4}),
    "qwen3": ("qwen3", GROUPED | SLIDING | {"attention_bias": True}),
    "gemma2": ("gemma2", GEMMA),
    "gemma3": ("gemma3_text", GEMMA | {"rope_parameters": BY_LAYER, "sliding_window_pattern": 2}),
    "phi3": (
        "phi3",
        GROUPED
        | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 5}
        | {"partial_rotary_factor": 0.7, "sliding_window": 30, "hidden_size": 84},
    ),
    "phi3-plain": ("phi3", GROUPED | {"sliding_window": 4}),
    "olmo2": ("olmo2", GROUPED | {"attention_bias": True}),
}
FAMILIES = ["gpt2", "neox", "llama", "neo", "qwen3", "gemma2", "gemma3", "phi3", "olmo2"]
HOSTILE = ["</script>", "<b>", "[red]", "\x1b[31m", "<img src=x onerror=alert(1)>", "$x$"]
PROMPT = "When John and Mary went to the store, John gave a drink to"
PROSE = "the cat sat on the mat and the dog sat on the log while a café kept its door open\n"


def hf_model(name, seed=0, **overrides):
    """Norm gains and biases are random too, since gains of 1 hide faults of folding."""
    family, options = CONFIGS[name]
    config = transformers.AutoConfig.for_model(family, **deepcopy(SHARED | options | overrides))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for key, weight in model.named_parameters():
            is_gain = weight.ndim == 1 and key.endswith("weight")
            weight.copy_(is_gain + 0.3 * torch.randn(weight.shape, generator=generator))
    return model.eval()


def family_model(name, seed=0):
    """With few enough heads for the oracle to list every path."""
    has_many = CONFIGS[name][1].get("num_attention_heads") == 14
    sizes = {"num_attention_heads": 4, "hidden_size": 24} if has_many else {}
    return qkov.load(hf_model(name, seed, **sizes).double(), dtype="float64")


def random_weights(
    seed=0, n_layers=2, n_heads=2, n_kv_heads=None, d_mlp=0, W_pos=True, smear=False
):
    generator = torch.Generator().manual_seed(seed)
    sizes = {"layer": n_layers, "head": n_heads, "kv_head": n_kv_heads or n_heads, "d_mlp": d_mlp}
    sizes |= {"vocab": 50, "ctx": 40, "d_model": 10, "d_head": 4}
    from qkov.model.handmade import AXES

    mlp = ["W_in", "W_out", "W_gate", "b_in", "b_out", "b_gate"]
    left_out = mlp * (d_mlp == 0) + ["W_pos"] * (not W_pos) + ["smear"] * (not smear)
    return {
        name: 0.5 * torch.randn([sizes[a] for a in axes.split()], generator=generator).double()
        for name, axes in AXES.items()
        if name not in left_out
    }


def attention_only(seed=0, n_layers=2, n_heads=2, positions="shortformer", norm="layer", **sizes):
    has_vectors = positions in ("learned", "shortformer")
    weights = random_weights(seed, n_layers, n_heads, W_pos=has_vectors, **sizes)
    return qkov.Model.from_weights(**weights, positions=positions, norm=norm, n_ctx=40)


def model_of(kind):
    if kind == "smeared":
        return attention_only(n_layers=3, positions="rotary", smear=True)
    return family_model(kind) if kind in CONFIGS else attention_only(n_layers=3, positions=kind)


KINDS = [*FAMILIES, "shortformer", "smeared"]


def ids(*shape, seed=0):
    return torch.randint(1, 50, shape, generator=torch.Generator().manual_seed(seed))


def induction_circuit(n_tokens=40, n_ctx=101):
    """0.0 copies the previous token, 1.0 matches on that and copies. 0.1 and 1.1 are all zeros."""
    token, previous, out, position = torch.eye(3 * n_tokens + n_ctx).split([n_tokens] * 3 + [n_ctx])
    W_Q, W_K, W_V = torch.zeros(3, 2, 2, token.shape[1], max(n_ctx, n_tokens))
    W_O = torch.zeros_like(W_Q).mT.contiguous()
    W_Q[0, 0, :, : n_ctx - 1], W_K[0, 0, :, :n_ctx] = 30 * position[1:].T, position.T
    W_V[0, 0, :, :n_tokens], W_O[0, 0, :n_tokens] = token.T, previous
    W_Q[1, 0, :, :n_tokens], W_K[1, 0, :, :n_tokens] = 30 * token.T, previous.T
    W_V[1, 0, :, :n_tokens], W_O[1, 0, :n_tokens] = token.T, 10 * out
    words = ["<s>", *(f"t{i}" for i in range(1, n_tokens))]
    return qkov.Model.from_weights(
        token, out.T, W_pos=position, W_Q=W_Q, W_K=W_K, W_V=W_V, W_O=W_O, scale=1.0, words=words
    )


def byte_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([PROSE], trainer)
    tokenizer.add_tokens(HOSTILE)
    return tokenizer


def save_with_tokenizer(path):
    """The embedding has ten more rows than the tokenizer has tokens."""
    tokenizer = byte_tokenizer()
    hf_model("gpt2", vocab_size=tokenizer.get_vocab_size() + 10).save_pretrained(path)
    tokenizer.save(str(path / "tokenizer.json"))
