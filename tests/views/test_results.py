"""What every result promises, on ordinary models and on degenerate ones."""

import json
from dataclasses import FrozenInstanceError

import pytest
import samples
import torch
from analyses import ALL, WITHOUT_A_HEAD

import qkov
from qkov.views.tokens import for_plotly

TEXT = "the" + "".join(samples.HOSTILE)


def displays(result):
    plain = json.dumps(result.to_dict(), allow_nan=False)
    assert len(result.to_frame()) == len(json.loads(plain)["rows"])
    figure = json.dumps(result.plot().to_plotly_json()) if hasattr(result, "plot") else ""
    return repr(result), result._repr_html_(), figure


@pytest.mark.parametrize("name", ALL)
def test_tokens_stay_text(tiny, name):
    result = ALL[name](tiny, TEXT)
    text, page, figure = displays(result)
    assert "\x1b" not in text
    for markup in ("</script>", "<img", "\x1b"):
        assert markup not in page + figure
    if name in ("bigrams", "circuit", "skip-trigrams", "patterns"):
        assert all(f'"{token}"' in text for token in ["[red]", "<b>", "\\x1b[31m"])
        assert "&lt;/script&gt;" in page
    with pytest.raises(FrozenInstanceError):
        result.values = None


@pytest.mark.parametrize("name", ALL)
def test_a_model_of_zeros_gives_no_nan(name):
    weights = {name: torch.zeros_like(w) for name, w in samples.random_weights().items()}
    result = ALL[name](qkov.Model.from_weights(**weights, norm="layer"), [1, 2, 3])
    assert "nan" not in displays(result)[0].split()


@pytest.mark.parametrize("name", WITHOUT_A_HEAD)
def test_a_zero_layer_model(name):
    result = WITHOUT_A_HEAD[name](samples.attention_only(n_layers=0), [1, 2, 3])
    assert result.notes()[0][:20] in displays(result)[0]


def test_plotly_labels_are_escaped():
    assert for_plotly("<b>&$x$\n") == "&lt;b&gt;&amp;&#36;x&#36;\\n"
