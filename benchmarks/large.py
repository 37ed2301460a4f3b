"""Copying scores and K-composition on random weights of Llama-3-8B's shape, and of smaller ones.

    python benchmarks/large.py [--device cuda] [SHAPE...]

Each checkpoint is written to a temporary folder, up to 16 GB, and then deleted. Linux only.
"""

import argparse
import json
import multiprocessing
import re
import tempfile
import threading
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

import qkov

D_HEAD, VOCABULARY = 128, 128_256
SHAPES = {  # layers, and heads in each
    "small": (8, 16),
    "deeper": (16, 16),
    "wider": (8, 32),
    "llama-3-8b": (32, 32),
}
JOBS = {
    "copying": qkov.copying_scores,
    "composition": lambda model: qkov.composition_scores(model, "K"),
}


def write_checkpoint(folder, n_layers, n_heads):
    d, d_kv, d_mlp = n_heads * D_HEAD, n_heads * D_HEAD // 4, 7 * n_heads * D_HEAD // 2
    config = {"model_type": "llama", "num_hidden_layers": n_layers, "vocab_size": VOCABULARY}
    config |= {"num_attention_heads": n_heads, "num_key_value_heads": n_heads // 4}
    config |= {"hidden_size": d, "intermediate_size": d_mlp, "rope_theta": 500_000}
    layer = {"self_attn.q_proj": (d, d), "self_attn.o_proj": (d, d), "mlp.down_proj": (d, d_mlp)}
    layer |= {"self_attn.k_proj": (d_kv, d), "self_attn.v_proj": (d_kv, d)}
    layer |= {"mlp.gate_proj": (d_mlp, d), "mlp.up_proj": (d_mlp, d)}
    layer |= {"input_layernorm": (d,), "post_attention_layernorm": (d,)}
    shards = [{f"model.layers.{i}.{name}": s for name, s in layer.items()} for i in range(n_layers)]
    shards += [
        {"model.embed_tokens": (VOCABULARY, d), "model.norm": (d,)},
        {"lm_head": (VOCABULARY, d)},
    ]
    files = {}
    for i, shapes in enumerate(shards):
        tensors = {
            f"{name}.weight": torch.empty(shape, dtype=torch.bfloat16).uniform_(-0.03, 0.03)
            for name, shape in shapes.items()
        }
        save_file(tensors, folder / f"{i}.safetensors")
        files |= dict.fromkeys(tensors, f"{i}.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def own_memory():
    """Resident bytes, without the pages of mapped files."""
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure(job, folder, device):
    samples = []

    def sample():
        while True:
            samples.append(own_memory())
            time.sleep(0.02)

    threading.Thread(target=sample, daemon=True).start()
    start = time.time()
    is_finite = bool(JOBS[job](qkov.load(folder, device=device)).values.isfinite().all())
    assert is_finite
    return f"{time.time() - start:.0f} s, {max(samples) / 1e9:.1f} GB"


def main(names, device):
    print("| Shape | Layers × heads | d_model | Copying scores | K-composition |")
    print("|---|---|---|---|---|")
    for name in names:
        n_layers, n_heads = SHAPES[name]
        with (
            tempfile.TemporaryDirectory() as folder,
            multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as process,
        ):
            process.apply(write_checkpoint, (Path(folder), n_layers, n_heads))
            cells = [process.apply(measure, (job, folder, device)) for job in JOBS]
        print(
            f"| {name} | {n_layers} × {n_heads} | {n_heads * D_HEAD} | {' | '.join(cells)} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", help=f"any of {', '.join(SHAPES)}; or all")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    main(arguments.shapes or SHAPES, arguments.device)
