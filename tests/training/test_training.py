import gzip
import json
import os
import random
import signal
import subprocess
import sys
import time
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import samples
import torch
from dense import Dense, assert_close
from safetensors.torch import load_file

import qkov
from qkov.loading import checkpoint
from qkov.model.rotary import Rotary
from qkov.training import run_folder
from qkov.training.dataset import prepare
from qkov.training.learner import Learner
from qkov.training.sources import opened

SMALL = {"heads": 2, "d_head": 8, "d_model": 16, "context": 16, "vocab_size": 300}
SMALL |= {"steps": 12, "snapshots": 3, "batch_tokens": 64}
WORDS = [*samples.PROSE.split(), "naïve", "日本語", "\n"]
TEXTS = [" ".join(random.Random(i).choices(WORDS, k=60)) + " end" for i in range(60)]
FIXTURE = Path(__file__).parent / "format-1"
FIXTURE_LOSS = 3.7248993  # as the release that wrote it computed


def train(folder, corpus=TEXTS, **settings):
    return qkov.train(corpus, output=folder, **SMALL | settings)


def contents(folder):
    files = [f for f in folder.rglob("*") if f.is_file() and run_folder.WORK not in f.parts]
    return {f.relative_to(folder): f.read_bytes() for f in files}


def dataset_of(corpus, folder):
    with opened(corpus, None, folder) as source:
        return prepare(source, 300, 16, folder)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("run"))
    return folder


@pytest.mark.parametrize(
    "settings",
    [
        {"layers": 0},
        {"layers": 1, "smeared_keys": True},
        {"positions": "learned", "d_mlp": 24, "precision": "float32"},
        {"layers": 3, "positions": "rotary", "precision": "bfloat16"},
    ],
)
def test_every_part_learns_and_the_checkpoint_opens(settings, tmp_path):
    model = train(tmp_path, steps=60, **settings)
    held_out, start = checkpoint.read_held_out(tmp_path), qkov.load(tmp_path, revision="step0")
    assert model.run(held_out).loss < start.run(held_out).loss - 0.2
    first, last = (load_file(tmp_path / f"snapshots/step{i}.safetensors") for i in (0, 60))
    unmoved = [name for name in first if torch.equal(first[name], last[name])]
    assert unmoved == ["W_pos"] * (model.config.n_layers == 0)  # only heads read those positions
    assert model.tokens("the cat") == ["<|start|>", *model.tokens("the cat", bos=False)]


def test_a_step_follows_the_gradient_of_the_real_loss():
    recipe = qkov.Recipe(**SMALL, smeared_keys=True, d_mlp=8, precision="float32")
    learner, ids = Learner(recipe, torch.ones(50).long(), torch.device("cpu")), samples.ids(3, 16)
    for step in range(3):
        learner.step(ids, step)
    loss = qkov.Model.from_weights(**learner.tensors(), **recipe.architecture).run(ids).loss
    parameters = list(learner.parameters.values())
    expected, seen = torch.autograd.grad(loss, parameters), {}
    for i, parameter in enumerate(parameters):
        parameter.register_hook(lambda gradient, i=i: seen.update({i: gradient.clone()}))
    assert_close(learner.step(ids, 3), loss.detach(), 1e-5)
    for i, gradient in enumerate(expected):
        assert_close(seen[i], gradient, 1e-6)


def test_the_format_1_fixture_opens_whole():
    model = qkov.load(FIXTURE, dtype="float64")
    tensors = load_file(FIXTURE / "model.safetensors")
    assert int(tensors.pop("step")) == 12
    by_hand = qkov.Model.from_weights(
        **{name: t.double() for name, t in tensors.items()}, positions="shortformer", norm="rms"
    )
    ids = model.tokenize("the cat sat on the mat")[0]
    assert_close(model(ids)[0], Dense(by_hand).run(ids).logits)
    assert_close(model.run(ids).loss, FIXTURE_LOSS, 1e-6)
    assert qkov.token_frequencies(model).most_common(1) == model.vocabulary.counts.argmax()
    assert qkov.measure_training(FIXTURE).steps == [0, 12]


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qkov", "format_version": 2}')
    with pytest.raises(qkov.LoadError, match="format_version=2"):
        qkov.load(tmp_path)


@pytest.mark.parametrize("stop_at", [0, 3, 4, 11])
def test_an_interrupted_run_resumes_to_the_same_bytes(run, stop_at, tmp_path, monkeypatch):
    real = Learner.step

    def step(self, ids, i):
        if i == stop_at:
            raise KeyboardInterrupt
        return real(self, ids, i)

    with monkeypatch.context() as patch:
        patch.setattr(Learner, "step", step)
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path)
    assert qkov.load(tmp_path).name.endswith(f"at step {stop_at // 4 * 4} of 12")
    train(tmp_path, iter(TEXTS))
    assert contents(tmp_path) == contents(run)


def test_a_killed_run_resumes_to_the_same_bytes(tmp_path):
    (corpus := tmp_path / "a.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    options = [
        f"--{k.replace('_', '-')}={v}" for k, v in (SMALL | {"steps": 600, "snapshots": 60}).items()
    ]
    environment = os.environ | {"PYTHONPATH": str(Path(qkov.__file__).parents[1])}

    def start(name):
        command = [sys.executable, "-m", "qkov", "train", corpus, "-o", tmp_path / name, *options]
        return subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)

    process = start("killed")
    while (
        process.poll() is None and not (tmp_path / "killed/snapshots/step30.safetensors").exists()
    ):
        time.sleep(0.005)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    assert [start(name).wait() for name in ("killed", "unbroken")] == [0, 0]
    assert contents(tmp_path / "killed") == contents(tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed=0"),
        ({"steps": 20}, "steps=12"),
        ({"corpus": TEXTS[1:]}, "another corpus"),
    ],
)
def test_another_run_is_never_overwritten(run, change, message):
    before = contents(run)
    with pytest.raises(qkov.InputError, match=message):
        train(run, **change)
    assert contents(run) == before


def test_a_new_run_does_not_take_up_an_earlier_one_s_state(run, tmp_path):
    (tmp_path / run_folder.WORK).mkdir()
    other = Learner(qkov.Recipe(**SMALL, seed=9), torch.ones(300).long(), torch.device("cpu"))
    run_folder.save_state(tmp_path, other, 8)
    train(tmp_path)
    assert contents(tmp_path) == contents(run)


def test_numpy_s_numbers_serve_as_settings(run, tmp_path):
    train(tmp_path, seed=np.int64(0), learning_rate=np.float32(1))
    assert contents(tmp_path) == contents(run)
    snapshots = [qkov.load(tmp_path, revision=f"step{step}") for step in (0, 4, 12)]
    assert qkov.measure_training(snapshots, qkov.read_held_out(tmp_path)).steps == [0, 4, 12]


def test_half_a_character_is_refused_with_its_line(tmp_path):
    with pytest.raises(qkov.InputError, match="line 2 is not valid text"):
        train(tmp_path, ["whole", "a\ud800b"])


def test_rotary_angles_keep_their_precision_in_bfloat16():
    rotary, x, at = Rotary((1.0, 0.3)), torch.ones(1, 4), torch.tensor([1001])
    assert_close(rotary.turn(x.bfloat16(), at, at), rotary.turn(x.double(), at, at), 0.02)


def test_a_folder_in_use_is_left_alone(tmp_path):
    with (
        run_folder.claimed(tmp_path / "a"),
        pytest.raises(qkov.InputError, match="Another process"),
    ):
        train(tmp_path / "a")
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(qkov.InputError, match="other files"):
        train(tmp_path)


def test_a_diverging_run_keeps_its_last_good_checkpoint(tmp_path):
    with pytest.raises(qkov.InputError, match="NaN or infinite at step"):
        train(tmp_path, learning_rate=1e30)
    assert qkov.load(tmp_path)("the cat").isfinite().all()


def test_files_as_people_save_them_train_alike(run, tmp_path):
    (files := tmp_path / "files").mkdir()
    for i, text in enumerate(TEXTS):
        (files / f"{i:02}.TXT").write_bytes(
            (text.replace("\n", "\r\n") + "\r\n").encode("utf-8-sig")
        )
    records = "\r\n\r\n".join(json.dumps({"body": text}) for text in TEXTS)
    (tmp_path / "a.JSONL.GZ").write_bytes(gzip.compress(records.encode()))
    for _ in range(2):  # the second time, the corpus's folder holds the run too
        train(files / "run", files)
    train(tmp_path / "run", qkov.Corpus(tmp_path / "a.JSONL.GZ", field="body"))
    assert contents(files / "run") == contents(tmp_path / "run") == contents(run)


@pytest.mark.parametrize(
    ("corpus", "settings", "message"),
    [
        ([], {}, "empty"),
        (["the cat"], {}, "too small: it has . tokens"),
        ([{"text": "a"}], {}, "holds strings"),
        (TEXTS, {"n_layers": 1}, "'n_layers'"),
        (TEXTS, {"layers": -1}, "layers must be"),
        (TEXTS, {"positions": "alibi"}, "'alibi'"),
    ],
    ids=range(6),
)
def test_a_refusal_leaves_the_folder_free_for_another_try(corpus, settings, message, tmp_path):
    with pytest.raises(qkov.InputError, match=message):
        train(tmp_path, corpus, **settings)
    assert train(tmp_path, layers=0).config.n_layers == 0


def test_an_existing_tokenizer(folder, tiny, tmp_path):
    model = train(tmp_path, tokenizer=folder)
    assert torch.equal(model.tokenize("the café"), tiny.tokenize("the café"))


@pytest.mark.parametrize(
    "texts", [TEXTS, [f"line {i} of many" for i in range(900)]], ids=["long", "short"]
)
def test_whole_documents_are_held_out_and_never_trained_on(texts, tmp_path):
    dataset = dataset_of(texts, tmp_path)

    def decoded(spans):
        text = "".join(
            dataset.tokenizer.decode(dataset.tokens[a:b].tolist(), False) for a, b in spans
        )
        return text.split("<|start|>")[1:]

    held_out, training = decoded(dataset.held_out), decoded(dataset.training)
    assert sorted(held_out + training) == sorted(texts)
    assert 0.04 < len(held_out) / len(texts) < 0.1
    assert dataset.counts().sum() == sum(b - a for a, b in dataset.training)


def test_a_single_document_gives_up_its_tail(tmp_path):
    dataset = dataset_of([" ".join(TEXTS) + " " + "~^" * 20], tmp_path)
    [[start, stop]] = dataset.held_out
    assert (stop, stop - start) == (len(dataset.tokens), len(dataset.tokens) // 20)
    marker, batches = int(dataset.tokens[-1]), dataset.batches(64, seed=0, first_step=0)
    assert all(marker not in next(batches) for _ in range(50))


def test_decomposed_accents_train_alike(run, tmp_path):
    train(tmp_path, [unicodedata.normalize("NFD", text) for text in TEXTS])
    assert (tmp_path / "model.safetensors").read_bytes() == (run / "model.safetensors").read_bytes()
