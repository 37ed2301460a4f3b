"""What every result promises, on ordinary models and on degenerate ones."""

import json
from dataclasses import FrozenInstanceError

import pytest
import samples
import torch

import qkov
from qkov.views.tokens import for_plotly

TEXT = "the" + "".join(samples.HOSTILE)
WITHOUT_A_HEAD = {
    "bigrams": lambda m, t: qkov.bigrams(m, t),
    "copying": lambda m, t: qkov.copying_scores(m),
    "self-copying": lambda m, t: qkov.self_copying(m),
    "composition": lambda m, t: qkov.composition_scores(m, "K"),
    "virtual weights": lambda m, t: qkov.virtual_weights(m, "embed", "unembed"),
    "suppression": lambda m, t: qkov.copy_suppression(m),
    "relation": lambda m, t: qkov.relation_scores(m, [(1, 2)]),
    "offsets": lambda m, t: qkov.offset_preferences(m),
    "induction scores": lambda m, t: qkov.induction_scores(m),
    "overlaps": lambda m, t: qkov.subspace_overlaps(m),
    "embeddings": lambda m, t: qkov.embedding_spectra(m),
    "erasers": lambda m, t: qkov.erasers(m),
    "probes": lambda m, t: qkov.probe_heads(m, t),
    "logit": lambda m, t: qkov.expand_logit(m, t),
    "terms": lambda m, t: qkov.term_importance(m, t),
    "virtual heads": lambda m, t: qkov.rank_virtual_heads(m, t),
    "ablation": lambda m, t: qkov.ablate_heads(m, t, method="mean"),
    "patching": lambda m, t: qkov.patch_heads(m, t, t, 3, 4),
}
WITH_A_HEAD = {
    "circuit": lambda m, t: qkov.circuit_rows(m, "0.0", "OV", t),
    "skip-trigrams": lambda m, t: qkov.skip_trigrams(m, "0.0", t),
    "spectrum": lambda m, t: qkov.copying_scores(m).spectrum("0.0"),
    "induction": lambda m, t: qkov.induction_test(m, "0.0"),
    "svd": lambda m, t: qkov.singular_directions(m, "1.0", k=99),
    "directions": lambda m, t: qkov.composition_by_direction(m, "0.0"),
    "score": lambda m, t: qkov.expand_score(m, t, "1.0"),
    "patterns": lambda m, t: qkov.attention_patterns(m, t, "1.0"),
    "joint ablation": lambda m, t: qkov.ablate(m, t, "0.0"),
    "cut": lambda m, t: qkov.cut_edges(m, ("0.0", "1.0", "K"), t),
}
ALL = WITHOUT_A_HEAD | WITH_A_HEAD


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
