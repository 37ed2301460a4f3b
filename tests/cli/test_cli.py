import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import samples

import qkov
from qkov.cli.app import app, main

TEXT = "the cat sat on the"
COMMANDS = {
    "heads --seed 3": lambda m: qkov.probe_heads(m, seed=3).beside(qkov.copying_scores(m)),
    "copying": qkov.copying_scores,
    "copying 1.1": lambda m: qkov.copying_scores(m).spectrum("1.1"),
    "copying --self -k 2": lambda m: qkov.self_copying(m, k=2),
    "composition --kind v": lambda m: qkov.composition_scores(m, "V"),
    "induction L0H1": lambda m: qkov.induction_test(m, "0.1"),
    "induction --seed 2": lambda m: qkov.induction_scores(m, seed=2),
    "copying --embedding auto": lambda m: qkov.copying_scores(m, embedding="auto"),
    "suppression -k 30": lambda m: qkov.copy_suppression(m, k=30),
    "composition --writer 0.1 --offset 2-4": lambda m: qkov.composition_by_direction(m, "0.1"),
    "offsets": qkov.offset_preferences,
    "overlaps --kind o": lambda m: qkov.subspace_overlaps(m, "O"),
    "embeddings": qkov.embedding_spectra,
    "erasers": qkov.erasers,
    "svd 1.1 --kind qk --embedding raw": (
        lambda m: qkov.singular_directions(m, "1.1", "QK", embedding="raw")
    ),
    "relation a b c d -k 99": lambda m: qkov.relation_scores(m, {"a": "b", "c": "d"}, k=99),
    "bigrams TEXT -k 2": lambda m: qkov.bigrams(m, TEXT, k=2),
    "circuit 0.1 TEXT --kind qk --smallest": (
        lambda m: qkov.circuit_rows(m, "0.1", "QK", TEXT, largest=False)
    ),
    "skip-trigrams 0.1 --corpus FILE": lambda m: qkov.skip_trigrams(m, "0.1", corpus=TEXT),
    "bugs 0.1 --corpus FILE": lambda m: qkov.skip_trigram_bugs(m, "0.1", TEXT),
    "virtual-weights mlp.0 unembed": lambda m: qkov.virtual_weights(m, "mlp.0", "unembed"),
    "explain TEXT --target a --versus b": lambda m: qkov.expand_logit(m, TEXT, "a", versus="b"),
    "score TEXT 1.0 --query 4 --key 2 --relative": (
        lambda m: qkov.expand_score(m, TEXT, "1.0", 4, 2, relative=True)
    ),
    "neuron TEXT 1 7 --no-bos": lambda m: qkov.expand_neuron(m, TEXT, 1, 7, bos=False),
    "attention TEXT --head 1.2": lambda m: qkov.attention_patterns(m, TEXT, "1.2"),
    "terms --corpus FILE": lambda m: qkov.term_importance(m, TEXT),
    "virtual-heads TEXT": lambda m: qkov.rank_virtual_heads(m, TEXT),
    "ablate TEXT --mean": lambda m: qkov.ablate_heads(m, TEXT, method="mean"),
    "ablate TEXT --head 0.0 --head 1.1 --freeze-patterns": (
        lambda m: qkov.ablate(m, TEXT, ["0.0", "1.1"], freeze_patterns=True)
    ),
    "patch --clean ab --corrupted cb --answer a --distractor c": (
        lambda m: qkov.patch_heads(m, "ab", "cb", "a", "c")
    ),
    "cut 0.0 2.1 --kind q": lambda m: qkov.cut_edges(m, ("0.0", "2.1", "Q")),
}


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["qkov", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


def program(*arguments, **variables):
    environment = os.environ | {"PYTHONPATH": str(Path(qkov.__file__).parents[1])} | variables
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("line", COMMANDS)
def test_commands_print_what_the_library_returns(line, run, folder, tiny, tmp_path):
    (tmp_path / "a.txt").write_text(TEXT + "\n")
    name, *rest = ({"TEXT": TEXT, "FILE": tmp_path / "a.txt"}.get(w, w) for w in line.split())
    expected = COMMANDS[line](tiny)
    code, out, _ = run(name, folder, *rest, "--json")
    assert (code, json.loads(out)) == (0, expected.to_dict())
    code, out, _ = run(name, folder, *rest)
    assert code == 0
    assert expected.notes()[0][:60] in out


def test_every_command_is_tested():
    tested = {line.split()[0] for line in COMMANDS} | {"report", "train", "history", "reproduce"}
    tested |= {"verify", "frequencies"}
    assert {
        command.name or command.callback.__name__ for command in app.registered_commands
    } == tested


def test_frequencies_at_a_range_of_offsets(run, tmp_path):
    samples.hf_model("neox").save_pretrained(tmp_path)
    expected = qkov.qk_by_frequency(qkov.load(tmp_path), "1.0", offset=range(2, 5)).to_dict()
    assert (
        json.loads(run("frequencies", tmp_path, "1.0", "--offset", "2-4", "--json")[1]) == expected
    )
    assert expected["offset"] == [2, 3, 4]


def test_verify_passes_a_sound_pass_and_fails_a_faulty_one(run, tmp_path, monkeypatch):
    samples.hf_model("gemma2").save_pretrained(tmp_path)
    code, out, _ = run("verify", tmp_path, "--tokens", 4)
    assert (code, out.count("holds"), "within the sliding window of 4" in out) == (0, 2, True)
    monkeypatch.setattr("qkov.model.config.Config.reach", lambda self, layer: self.n_ctx)
    code, out, _ = run("verify", tmp_path)
    assert (code, out.count("FAILS")) == (1, 2)


def test_report_shows_progress_and_findings(run, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, out, err = run("report", folder, "--text", TEXT)
    assert (code, out[:26]) == (0, "There is no induction head")
    assert "Skip-trigrams..." in err
    assert TEXT in (tmp_path / f"{folder.name}-report.html").read_text(encoding="utf-8")


def test_tokens_stay_text(run, folder):
    _, out, _ = run("bigrams", folder, "".join(samples.HOSTILE), "-k", 1)
    assert all(token in out for token in ["[red]", "<b>", "</script>", "\\x1b[31m"])
    assert "\x1b" not in out


def assert_one_message(outcome, cause):
    code, out, err = outcome
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert cause in err
    assert "\x1b" not in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["skip-trigrams", "9.9"], "heads 0.0 to 2.2"),
        (["skip-trigrams", "[red]\x1b"], "[red]"),
        (["composition", "--kind", "KX"], "'KX'"),
        (["composition", "--offset", "3-"], "'3-'"),
        (["composition", "--offset", "5-2"], "must rise"),
        (["relation", "a", "b", "c"], "there are 3"),
        (["frequencies", "0.0"], "'learned'"),
        (["explain", ""], "empty"),
        (["terms", ""], "empty"),
        (["terms"], "either a text or --corpus"),
        (["terms", "--corpus", "missing.txt"], "missing.txt"),
        (["report", "--text", " cat" * 50], "51 tokens"),
        (["heads", "--text", " cat" * 50], "51 tokens"),
        (["ablate", " cat" * 50], "51 tokens"),
        (["explain", TEXT, "--target", " the mat"], "0:' the' 1:' mat'"),
    ],
)
def test_bad_input_gets_one_message(run, folder, arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_one_message(run(arguments[0], folder, *arguments[1:]), cause)
    assert not list(tmp_path.iterdir())


def test_bad_models_get_one_message(run, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "model")
    (copy / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])
    assert_one_message(run("heads", copy), "truncated")
    (copy / "model.safetensors").unlink()
    assert_one_message(run("heads", copy), "no weights file")
    (copy / "config.json").write_text('{"model_type": "t5"}')
    assert_one_message(run("heads", copy), "'t5'")
    assert_one_message(run("heads", tmp_path / "nothing"), "does not exist")
    assert_one_message(run("heads", "not a/valid/id"), "neither a folder nor a hub id")


def test_offline_the_cache_serves_and_an_unknown_model_gets_one_message(gpt2):
    known = program("-m", "qkov", "bigrams", gpt2.name, " Barack", HF_HUB_OFFLINE="1")
    assert '" Obama"' in known.stdout
    unknown = program("-m", "qkov", "heads", "no-such/model", HF_HUB_OFFLINE="1")
    assert_one_message((unknown.returncode, unknown.stdout, unknown.stderr), "no-such/model")


@pytest.mark.parametrize("arguments", [["--help"], ["report", "--help"]])
def test_help_does_not_import_torch(arguments):
    done = program("-X", "importtime", "-m", "qkov", *arguments)
    assert "Usage: qkov" in done.stdout
    assert "qkov.cli.command" in done.stderr
    assert "torch" not in done.stderr


def test_train_and_history(run, tmp_path):
    (corpus := tmp_path / "a.txt").write_text(samples.PROSE * 100, encoding="utf-8")
    options = ["-o", tmp_path / "run", "--layers", 1, "--context", 16, "--batch-tokens", 64]
    code, out, _ = run("train", corpus, *options, "--steps", 30, "--snapshots", 2, "--json")
    assert (code, len(json.loads(out)["rows"])) == (0, 15)
    rows = json.loads(run("history", tmp_path / "run", "--json")[1])["rows"]
    assert [row["step"] for row in rows] == [0, 15, 30]
    assert rows[-1]["loss"] < rows[0]["loss"] - 1
    code, _, err = run("train", corpus, *options, "--steps", 31, "--snapshots", 2)
    assert (code, "holds a run with steps=30" in err) == (2, True)
