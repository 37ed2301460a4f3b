"""Time our trainer to the loss that TransformerLens's reaches at the best of three rates.

    pip install ".[bench]" && python benchmarks/training.py [STEPS]

Both train the default two-layer model on the same batches of the same tokens, one after the other.
Neither time includes tokenising, and ours includes writing its checkpoints.
"""

import sys
import tempfile
import time
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.tools.training import TrainConfig, train

import qkov
from qkov.training.dataset import prepare
from qkov.training.sources import opened
from qkov.training.trainer import fit

RATES = (1e-3, 3e-3, 1e-2)
RECIPE = qkov.Recipe()


@torch.no_grad()
def held_out_loss(model, windows):
    losses = [
        torch.nn.functional.cross_entropy(model(ids)[:, :-1].mT, ids[:, 1:], reduction="sum")
        for ids in windows.split(16)
    ]
    return float(sum(losses)) / windows[:, 1:].numel()


def train_peer(dataset, rate, n_steps):
    torch.manual_seed(0)
    config = {
        "n_layers": RECIPE.layers,
        "n_heads": RECIPE.heads,
        "d_head": RECIPE.d_head,
        "d_model": RECIPE.d_model,
        "n_ctx": RECIPE.context,
        "d_vocab": dataset.d_vocab,
        "attn_only": True,
        "normalization_type": "RMS",
        "positional_embedding_type": "shortformer",
    }
    model = TransformerBridge.boot_native(config, device="cpu")
    batches = islice(dataset.batches(RECIPE.n_windows, seed=0, first_step=0), n_steps)
    rows = [{"tokens": row} for batch in batches for row in batch]
    settings = TrainConfig(
        num_epochs=1,
        batch_size=RECIPE.n_windows,
        lr=rate,
        optimizer_name="AdamW",
        weight_decay=0.01,
        warmup_steps=20,
        device="cpu",
        print_every=None,
    )
    start = time.time()
    train(model, settings, rows)
    return time.time() - start, held_out_loss(model, dataset.held_out_windows())


def train_ours(source, dataset, cache, n_steps):
    (folder := cache / f"run-{n_steps}").mkdir()
    (folder / ".qkov").mkdir()
    start = time.time()
    fit(source, replace(RECIPE, steps=n_steps), folder, cache, torch.device("cpu"))
    return time.time() - start, held_out_loss(qkov.load(folder), dataset.held_out_windows())


def main(n_steps):
    with tempfile.TemporaryDirectory() as name, opened(None, None, Path(name)) as source:
        dataset = prepare(source, RECIPE.vocab_size, RECIPE.context, Path(name))
        peer = []
        for rate in RATES:
            peer.append(train_peer(dataset, rate, n_steps))
            seconds, loss = peer[-1]
            print(
                f"TransformerLens, rate {rate:g}: {seconds:.1f} s, loss {loss:.3f}",
                flush=True,
            )
        peer_seconds, target = min(peer, key=lambda run: run[1])
        for our_steps in range(n_steps // 10, n_steps + 1, n_steps // 10):
            seconds, loss = train_ours(source, dataset, Path(name), our_steps)
            print(f"qkov, {our_steps} steps: {seconds:.1f} s, loss {loss:.3f}", flush=True)
            if loss <= target:
                print(f"qkov reaches {target:.3f} in 1/{peer_seconds / seconds:.1f} of the time.")
                return
    sys.exit(f"qkov did not reach {target:.3f}.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 600)
