import re

import pytest
import samples
from pages import opened

import qkov


def test_findings_of_a_hand_built_circuit(tmp_path):
    findings = qkov.write_report(samples.induction_circuit(), tmp_path / "r.html")
    assert findings[0] == (
        "1.0 is an induction head: prefix matching 1.00, fed through its keys by previous-token "
        "head 0.0. Cutting that K edge leaves 0.03; cutting a control edge from 0.1 leaves 1.00."
    )


def test_a_random_model_is_not_given_an_induction_head(tiny, tmp_path):
    assert qkov.write_report(tiny, tmp_path / "r.html")[0].startswith("There is no induction head")


@pytest.mark.parametrize("n_layers", [0, 1, 2])
def test_every_figure_draws(browser, n_layers, tmp_path):
    qkov.write_report(
        samples.attention_only(n_layers=n_layers, positions="rotary"), tmp_path / "r.html"
    )
    with opened(browser, tmp_path / "r.html") as page:
        assert page.locator(".plot").count() == [0, 7, 11][n_layers]
        assert page.locator(".plot:has(.main-svg)").count() == [0, 7, 11][n_layers]
        assert page.locator("#direct tbody tr").count() > 0
        assert ("offset" in page.inner_text("main")) == (n_layers > 0)


def test_tokens_stay_text(browser, tiny, tmp_path):
    text = "".join(samples.HOSTILE)
    qkov.write_report(tiny, tmp_path / "r.html", texts=text, corpus=text)
    with opened(browser, tmp_path / "r.html") as page:
        for place in ("#head-trigrams", "#direct", "#texts h3"):
            assert all(t in page.inner_text(place) for t in ["</script>", "<b>", "<img src=x"])
        assert page.locator("main b, main img").count() == 0


def test_gpt2(browser, gpt2, tmp_path):
    qkov.write_report(gpt2, tmp_path / "r.html")
    with opened(browser, tmp_path / "r.html") as page:
        first = page.locator("#findings li").first.inner_text()
        assert re.match(r"5\.5 is an induction head: .* previous-token head 4\.11\. Cutting", first)
        assert "limited to the" in page.inner_text("#head")

        cells = page.locator("[data-figure=previous_token] .nsewdrag")
        box = cells.bounding_box()
        cells.click(position={"x": box["width"] * 11.5 / 12, "y": box["height"] * 4.5 / 12})
        assert page.input_value("#head-picker") == "4.11"
        assert "OV positivity\t0.953" in page.inner_text("#head-scores")

        page.select_option("#head-picker", "11.3")
        assert "OV spectrum of 11.3" in page.inner_text("[data-figure=spectrum]")
        assert page.locator("[data-figure=spectrum] .point").count() == 64
        source, _, outs = page.locator("#head-trigrams tr").first.locator("td").all_inner_texts()
        assert source.split('"')[1] in outs  # the strongest copying head


def test_a_failure_keeps_the_earlier_file(tiny, tmp_path):
    (path := tmp_path / "r.html").write_text("earlier")
    with pytest.raises(qkov.InputError, match="empty"):
        qkov.write_report(tiny, path, texts=[""])
    assert (path.read_text(), list(tmp_path.iterdir())) == ("earlier", [path])


@pytest.mark.parametrize("name", ["missing/r.html", "."])
def test_a_bad_path_is_found_before_any_work(tiny, tmp_path, name, monkeypatch):
    monkeypatch.delattr("qkov.report.page.survey")
    with pytest.raises(qkov.InputError, match="Cannot write"):
        qkov.write_report(tiny, tmp_path / name)
