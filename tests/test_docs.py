"""The manual's samples and the notebooks run, and the reference is complete."""

import re
import shlex
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import qkov
from qkov.cli.app import app, main
from qkov.report.survey import _survey_heads

ROOT = Path(__file__).parents[1]
PAGES = {
    p.name: p.read_text("utf-8") for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


def samples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


@pytest.fixture
def quickly(gpt2, gpt2_explorer, monkeypatch, tmp_path):
    """Training is cut to a few steps, and GPT-2's heads are surveyed only once."""
    load, train, reproduce = qkov.load, qkov.train, qkov.reproduce
    monkeypatch.setattr(qkov, "load", lambda name, **k: gpt2 if name == "gpt2" else load(name, **k))
    few = {"steps": 2}
    monkeypatch.setattr(qkov, "train", lambda *a, **k: train(*a, **k | few))
    monkeypatch.setattr(qkov, "reproduce", lambda *a, **k: reproduce(*a, **k | few))
    monkeypatch.setattr(
        "qkov.report.survey._survey_heads",
        lambda model, *a: (
            gpt2_explorer._survey.heads if model is gpt2 else _survey_heads(model, *a)
        ),
    )
    monkeypatch.setattr("qkov.training.dataset._MOST_HELD_OUT", 5000)
    monkeypatch.chdir(tmp_path)


@pytest.mark.xdist_group("gpt2")
@pytest.mark.parametrize("page", [page for page in PAGES if samples(page, "python")])
def test_python_samples_run(page, quickly, capsys):
    exec("\n".join(samples(page, "python")), {})
    assert capsys.readouterr().out


@pytest.mark.xdist_group("gpt2")
@pytest.mark.parametrize("page", [page for page in PAGES if samples(page, "sh")])
def test_commands_run(page, quickly, monkeypatch):
    lines = re.findall(r"\bqkov (.*)", "".join(samples(page, "sh")))
    assert lines
    for arguments in (shlex.split(line, comments=True) for line in lines):
        monkeypatch.setattr(sys, "argv", ["qkov", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        assert stop.value.code == (arguments[0] == "reproduce")  # two steps bear out few claims


def outputs_of(name, folder, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "src"))
    notebook = nbformat.read(ROOT / "examples" / f"{name}.ipynb", 4)
    NotebookClient(notebook, resources={"metadata": {"path": folder}}).execute()
    outputs = str([cell.get("outputs") for cell in notebook.cells])
    assert "<iframe" in outputs
    assert not re.search(r"<script[^>]* src=|import \"https", outputs)
    return outputs


@pytest.mark.xdist_group("grown")
def test_the_paper_s_notebook_runs(grown, monkeypatch):
    assert "prefix matching of 1." in outputs_of("the_paper", grown.parents[1], monkeypatch)


def test_the_circuit_hunt_bears_out_its_story(gpt2, tmp_path, monkeypatch):
    outputs = outputs_of("circuit_hunt", tmp_path, monkeypatch)
    intact, ablated = map(float, re.findall(r"Mary leads by (-?[\d.]+)", outputs))
    assert ablated < intact / 3


def test_every_public_name_and_command_is_in_the_reference():
    manual = PAGES["api.md"] + PAGES["training.md"]
    commands = [command.name or command.callback.__name__ for command in app.registered_commands]
    assert len(qkov.__all__) > len(commands) > 20
    assert [name for name in qkov.__all__ if not re.search(rf"\b{name}\b", manual)] == []
    assert [name for name in commands if f"| `{name} " not in PAGES["cli.md"]] == []


def test_links_lead_somewhere():
    for name, text in PAGES.items():
        for target in re.findall(r"\]\((?!http)([^)]+)\)", text):
            file, _, anchor = target.partition("#")
            path = (ROOT if name == "README.md" else ROOT / "docs") / (file or name)
            assert path.exists(), target
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", path.read_text("utf-8"))
                assert anchor in [
                    re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings
                ]
