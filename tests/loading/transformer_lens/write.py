"""Write tiny random models, with their logits, using whichever TransformerLens is installed.

The folders beside this file come from running it with versions 2.16.1 and 4.5.0.
"""

import json
from pathlib import Path

import torch
import transformer_lens

SHAPE = {"n_layers": 2, "d_model": 8, "n_ctx": 12, "d_head": 3, "n_heads": 2, "d_vocab": 20}
VARIANTS = {
    "attention-only": {"attn_only": True},
    "shortformer": {"attn_only": True, "positional_embedding_type": "shortformer"},
    "mlp": {"act_fn": "gelu_new", "d_mlp": 5, "normalization_type": "RMS", "attn_scale": 2.5},
    "folded": {"act_fn": "relu", "d_mlp": 5, "normalization_type": "LNPre", "eps": 0.1},
    "no-norm": {"attn_only": True, "normalization_type": None, "n_key_value_heads": 1},
}


def build(options):
    if "HookedTransformer" in vars(transformer_lens):
        config = transformer_lens.HookedTransformerConfig(**options)
        return "hooked", transformer_lens.HookedTransformer(config)
    from transformer_lens.config import TransformerBridgeConfig
    from transformer_lens.model_bridge import TransformerBridge

    return "bridge", TransformerBridge.boot_native(TransformerBridgeConfig(**options))


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    for name, options in VARIANTS.items():
        kind, model = build(SHAPE | options)
        for weight in model.parameters():
            weight += 0.3 * torch.randn_like(weight)
        (folder := Path(__file__).parent / f"{kind}-{name}").mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(model.cfg.to_dict(), default=str) + "\n")
        torch.save(model.state_dict(), folder / "model.pt")
        logits = model(torch.arange(12)[None])[0]
        (folder / "logits.json").write_text(json.dumps(logits.double().round(decimals=6).tolist()))
