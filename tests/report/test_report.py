"""The findings, and the file that holds them."""

import pytest
import samples

import qkov


def test_findings_of_a_hand_built_circuit(tmp_path):
    findings = qkov.write_report(samples.induction_circuit(), tmp_path / "r.html")
    assert findings[:2] == [
        "1.0 is an induction head: prefix matching 1.00, fed through its keys by previous-token "
        "head 0.0. Cutting that K edge leaves 0.03; cutting a control edge from 0.1 leaves 1.00.",
        "The weights alone pick out 1 of these 1, given as many guesses.",
    ]


@pytest.mark.parametrize("kind", samples.KINDS)
def test_a_random_model_is_not_given_an_induction_head(kind):
    assert qkov.explore(samples.model_of(kind)).findings[0].startswith("There is no induction head")


def test_a_failure_keeps_the_earlier_file(tiny, tmp_path):
    (path := tmp_path / "r.html").write_text("earlier")
    with pytest.raises(qkov.InputError, match="empty"):
        qkov.write_report(tiny, path, texts=[""])
    assert (path.read_text(), list(tmp_path.iterdir())) == ("earlier", [path])


@pytest.mark.parametrize("name", ["missing/r.html", "."])
def test_a_bad_path_is_found_before_any_work(tiny, tmp_path, name, monkeypatch):
    monkeypatch.delattr("qkov.report.explorer.survey")
    with pytest.raises(qkov.InputError, match="Cannot write"):
        qkov.write_report(tiny, tmp_path / name)


def test_a_section_that_the_model_lacks_is_refused():
    with pytest.raises(qkov.InputError, match="'direct'; got 'composition'"):
        qkov.explore(samples.attention_only(n_layers=1)).view("composition")
