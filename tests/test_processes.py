"""Two processes under torchrun give what one gives."""

import json
import os
import subprocess
import sys
from pathlib import Path

import samples
import torch
from dense import assert_close

import qkov

TEXTS = [" ".join(samples.PROSE.split()[: 2 + i % 9]) for i in range(300)]
RECIPE = {"steps": 6, "context": 16, "batch_tokens": 48, "snapshots": 2, "precision": "float32"}


def analyses(model):
    rows = samples.ids(120, 40)
    return {
        "ablation": qkov.ablate_heads(model, TEXTS[:9], method="mean").values,
        "joint ablation": qkov.ablate(model, TEXTS, "0.0").change,
        "patching": qkov.patch_heads(model, rows[:3], rows[3:6], 3, 4).values,
        "terms": qkov.term_importance(model, TEXTS).losses,
        "virtual heads": qkov.rank_virtual_heads(model, TEXTS).values,
        "cut": qkov.cut_edges(model, ("0.0", "1.0", "K"), TEXTS).loss_after,
        "composition": qkov.composition_scores(model, "K").values,
        "in context": qkov.in_context_learning(model, rows).losses,
        "counts": qkov.token_frequencies(model, TEXTS).probabilities,
        "bugs": [row[4] for row in qkov.skip_trigram_bugs(model, "0.0", TEXTS).rows],
    }


def in_each_process(folder, output):
    rank, model, n_layers = os.environ["RANK"], qkov.load(folder), []
    layer = type(model.forward()).layer
    type(model.forward()).layer = lambda *given: n_layers.append(1) or layer(*given)
    with qkov.sharded():
        results = analyses(model) | {"layers run together": len(n_layers)}
        own_text, own_model = [1, 2, 3][:: (-1) ** int(rank)], samples.attention_only(int(rank))
        for given in [(model, own_text), (own_model, [1, 2, 3])]:
            try:
                qkov.ablate_heads(*given)
            except qkov.InputError as error:
                results.setdefault("refusals", []).append(str(error))
    n_layers.clear()
    results["alone"] = analyses(model) if rank == "0" else None  # the other does not join in
    results["layers run alone"] = len(n_layers)
    qkov.train([samples.PROSE * 100], output=output / "run", **RECIPE)
    torch.save(results, output / f"{rank}.pt")


def torchrun(*arguments):
    paths = os.pathsep.join(
        str(Path(module.__file__).parents[i]) for module, i in [(qkov, 1), (samples, 0)]
    )
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "torch.distributed.run",
            *launch,
            "--local-addr=127.0.0.1",
            *map(str, arguments),
        ],
        env=os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        check=False,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_sweeps_and_training_are_shared(folder, tmp_path):
    torchrun(__file__, folder, tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    for results in (first, second):
        for name, expected in first["alone"].items():
            assert_close(results[name], expected, 1e-5)
        assert ["the same model and text" in each for each in results["refusals"]] == [True, True]
        assert results["layers run together"] < 0.7 * first["layers run alone"]
    alone = qkov.train([samples.PROSE * 100], output=tmp_path / "alone", **RECIPE)
    untrained, together = (qkov.load(tmp_path / "run", revision=r) for r in ("step0", None))
    assert_close(together("the cat sat"), alone("the cat sat"), 1e-3)
    assert (together("the cat sat") - untrained("the cat sat")).abs().max() > 0.1


def test_a_command_prints_once(folder, tiny):
    printed = json.loads(torchrun("-m", "qkov", "ablate", folder, "the cat sat", "--json"))
    expected = qkov.ablate_heads(tiny, "the cat sat").values.flatten()
    assert_close([row["change"] for row in printed["rows"]], expected, 1e-5)


if __name__ == "__main__":
    in_each_process(Path(sys.argv[1]), Path(sys.argv[2]))
