"""Files that TransformerLens wrote, against the logits that it gave."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from dense import assert_close

import qkov

SAVED = Path(__file__).with_name("transformer_lens")
NAMES = [
    f"{kind}-{name}"
    for kind in ("hooked", "bridge")
    for name in ("attention-only", "shortformer", "mlp", "folded", "no-norm")
]
IDS = torch.arange(12)


def read(name, file):
    return json.loads((SAVED / name / file).read_text())


@pytest.mark.parametrize("name", NAMES)
def test_saved_models_match(name):
    expected = torch.tensor(read(name, "logits.json"))
    live = json.loads((SAVED / name / "config.json").read_text(), parse_float=np.float64)
    in_memory = SimpleNamespace(
        cfg=SimpleNamespace(to_dict=lambda: live),
        state_dict=lambda: torch.load(SAVED / name / "model.pt"),
    )
    for source in (SAVED / name, in_memory):
        model = qkov.load(source)
        assert_close(model(IDS)[0], expected, 1e-4)
    terms = qkov.expand_logit(model, IDS, 3).to_frame()["logit"]
    assert_close(terms.sum(), expected[-1, 3] - expected[-1].mean(), 1e-3)


@pytest.mark.parametrize("name", ["hooked-attention-only", "hooked-shortformer"])
def test_the_layout_of_the_public_checkpoints(name, tmp_path, folder):
    """They have the keys of their training script, and name a tokenizer that is kept elsewhere."""
    config = {key: read(name, "config.json")[key] for key in ("n_layers", "d_model", "d_head")}
    config |= {"n_heads": 2, "n_ctx": 12, "d_vocab": 20, "d_mlp": 32, "act_fn": "solu_ln"}
    config |= {"attn_only": True, "normalization": "LN", "ln_eps": 1e-5, "lr_hidden": 0.002}
    config |= {"shortformer_pos": "shortformer" in name, "tokenizer_name": str(folder)}
    (tmp_path / "config.json").write_text(json.dumps(config))
    shutil.copy(SAVED / name / "model.pt", tmp_path / "model_final.pth")
    (tmp_path / "model_init.pth").touch()
    model = qkov.load(tmp_path)
    assert_close(model(IDS)[0], read(name, "logits.json"), 1e-4)
    assert model.tokens("!#", bos=False) == ["!", "#"]


@pytest.mark.parametrize(
    "changes",
    [
        {"act_fn": "solu_ln"},
        {"architecture": "mingpt"},
        {"attention_dir": "bidirectional"},
        {"attn_scores_soft_cap": 50.0},
        {"final_rms": True},
        {"parallel_attn_mlp": True},
        {"positional_embedding_type": "alibi"},
        {"use_attn_scale": False},
    ],
)
def test_other_maths_is_refused_by_name(changes, tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(read("hooked-folded", "config.json") | changes)
    )
    with pytest.raises(qkov.UnsupportedError, match=next(iter(changes))):
        qkov.load(tmp_path)


def test_two_weights_files_are_ambiguous(tmp_path):
    copy = shutil.copytree(SAVED / "hooked-mlp", tmp_path / "model")
    shutil.copy(copy / "model.pt", copy / "model_9.pt")
    with pytest.raises(qkov.LoadError, match=r"model\.pt, model_9\.pt"):
        qkov.load(copy)
