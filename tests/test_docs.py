import re
from pathlib import Path

import pytest

import qkov

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("name", ["README.md", "docs/api.md"])
def test_the_samples_run(name, gpt2, capsys, monkeypatch):
    monkeypatch.setattr(qkov, "load", lambda name: gpt2)
    samples = re.findall(r"```python\n(.*?)```", (ROOT / name).read_text("utf-8"), re.DOTALL)
    exec("\n".join(samples), {})
    assert "mlp.0 → 9.9 → logit" in capsys.readouterr().out


def test_every_public_name_is_documented():
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    functions = [name for name in qkov.__all__ if name.islower() and callable(getattr(qkov, name))]
    assert len(functions) > 20
    assert [name for name in functions if not re.search(rf"\b{name}\b", manual)] == []
