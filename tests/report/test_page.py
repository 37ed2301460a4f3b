"""The explorer, in Chromium. `opened` fails on any console error or network request."""

import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
import samples
from pages import draw_all, drawn, opened
from playwright.sync_api import expect
from samples import PROMPT

import qkov

pytestmark = pytest.mark.xdist_group("gpt2")


@pytest.fixture(scope="module")
def report(gpt2_explorer, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "gpt2.html"
    gpt2_explorer.save(path)
    return path


@pytest.fixture
def page(browser, report):
    with opened(browser, report) as page:
        yield page


def test_findings_come_first_and_link_to_heads(page, report):
    assert report.stat().st_size < 15e6
    assert page.locator("main h2").first.inner_text() == "Findings"
    first = page.locator("#findings li").first
    assert re.match(r"5\.5 is an induction head: .* head 4\.11\. Cutting", first.inner_text())
    assert first.locator("button").all_inner_texts() == ["5.5", "4.11", "0.5"]
    first.get_by_text("4.11").click()
    expect(page.locator("#head-title")).to_be_in_viewport()
    assert page.inner_text("#head-roles").startswith("Previous tokenIt pays 0.99")
    assert "5.5 Induction\tK" in page.inner_text("#head-readers")


def test_a_click_opens_a_head_and_the_address_keeps_it(browser, page, report):
    page.select_option("[data-state=map]", "positivity")
    cells = drawn(page, "map").locator(".nsewdrag")
    box = cells.bounding_box()
    place = {"x": box["width"] * 7.5 / 12, "y": box["height"] * 10.5 / 12}
    cells.hover(position=place)
    expect(page.locator(".hovertext")).to_have_text("10.7: -0.108")
    cells.click(position=place)
    assert "OV positivity\t−0.108" in page.inner_text("#head-scores")
    assert "Copy suppression" in page.inner_text("#head-roles")
    assert page.url.endswith("#map=positivity&head=10.7")
    with opened(browser, report, "#" + page.url.partition("#")[2]) as shared:
        expect(shared.locator("#head-title")).to_have_text("Head 10.7")
        expect(shared.locator("#head-title")).to_be_in_viewport()
        assert shared.input_value("[data-state=map]") == "positivity"
    page.go_back()
    expect(page.locator("#head-title")).to_have_text("Head 5.5")


def test_an_address_that_names_nothing_is_ignored(browser, report):
    with opened(browser, report, "#head=99.9&map=constructor&text=7&a]=1") as page:
        assert page.inner_text("#head-title") == "Head 5.5"


def test_the_scatter_takes_any_two_scores(page):
    page.select_option("[data-state=x]", "previous_token")
    page.select_option("[data-state=y]", "suppression")
    points = drawn(page, "scatter").locator(".trace").first.locator(".point")
    assert points.count() == 144
    points.nth(4 * 12 + 11).hover(force=True)
    expect(page.locator(".hovertext")).to_contain_text("4.11: 0.98")
    points.nth(4 * 12 + 11).click(force=True)
    assert page.input_value("#head-picker") == "4.11"


def test_a_head_s_page(page, gpt2):
    page.select_option("#head-picker", "4.11")
    heights = drawn(page, "offsets").evaluate("plot => plot.data[0].y")
    assert heights == pytest.approx(qkov.offset_preferences(gpt2).values[4, 11].tolist(), abs=1e-4)
    for head, is_effective in [("0.1", False), ("11.3", True)]:
        page.select_option("#head-picker", head)
        assert ("effective" in page.text_content("[data-notes=trigrams]")) == is_effective
    expect(drawn(page, "spectrum")).to_contain_text("OV spectrum of 11.3")
    assert drawn(page, "spectrum").locator(".point").count() == 64
    rows = page.locator("#head-trigrams tr")
    source, _, outs = (
        cell.locator(".token > span:last-of-type") for cell in rows.first.locator("td").all()
    )
    word = source.inner_text()
    assert word in outs.all_inner_texts()  # the strongest copying head
    page.fill("#head-search", word.upper())
    assert 0 < rows.count() == rows.filter(has=page.locator(".match")).count() < 40
    assert page.locator("#head-directions tr").count() == 8
    assert "limited to the" in page.locator("#head").text_content()


def test_the_composition_graph(page, gpt2):
    scores = {kind: qkov.composition_scores(gpt2, kind).values for kind in "KV"}
    page.locator("#graph [data-head='4.11']").hover()
    assert page.inner_text("#graph-status").startswith(
        f"4.11 → 5.5: {scores['K'][4, 11, 5, 5]:.3f}"
    )
    page.check("[name=kind][value=V]")
    page.locator("#threshold").fill("0.11")
    n_edges = int((scores["V"].round(decimals=4) >= 0.11).sum())
    assert page.inner_text("#graph-status").startswith(f"Edges of 0.110 or more: {n_edges}.")
    assert page.locator("#graph .edge[stroke-dasharray=none]").count() == n_edges > 0
    page.locator("#graph [data-head='11.8']").click()
    page.check("#only-open")
    assert page.input_value("#head-picker") == "11.8"
    assert 0 < page.locator("#graph .edge").count() < n_edges


def test_attention_on_a_text(page, gpt2):
    found, status = qkov.attention_patterns(gpt2, PROMPT), page.locator("#attention-status")
    page.select_option("#head-picker", "9.9")
    page.locator("#attention [data-position='14']").hover()
    assert f"9.9 looks at ␣Maryat 4{found.patterns[9, 9, 14, 4]:.2f}" in status.inner_text()
    fills = page.eval_on_selector_all("#attention g rect", "all => all.map(box => box.style.fill)")
    assert (fills[4], fills[3]) == ("var(--blue)", "var(--panel)")
    page.check("[name=mode][value=weighted]")
    assert f"␣Maryat 4{found.value_weighted[9, 9, 14, 4]:.2f}" in status.inner_text()
    page.check("[name=mode][value=effect]")
    page.locator("#attention [data-position='10']").hover()
    effect = f"{found.logit_effect[9, 9, 9]:+.2f}".replace("-", "−")
    assert status.inner_text() == f"9.9 adds {effect} to the logit of ␣Johnat 10"


def test_the_path_diagram_adds_up(page, gpt2):
    total = qkov.expand_logit(gpt2, PROMPT).total
    assert page.inner_text("#paths-title").startswith("Logit of ␣Mary")
    values = page.locator("#paths .path > text[text-anchor=end]").all_text_contents()
    assert sum(float(v.replace("−", "-")) for v in values) == pytest.approx(total, abs=0.1)
    assert "␣Mary9.9" in page.locator("#paths").text_content()
    page.locator("#paths [data-head='10.7']").first.click()
    assert page.input_value("#head-picker") == "10.7"


def test_spaces_newlines_and_stray_bytes_are_marked_and_their_lookalikes_are_not(page):
    page.select_option("[data-state=text]", "1")
    kinds = {"mark": "␣↵→␣", "byte": "‹e2›‹90›‹a3›‹e9›‹ac›‹b1›", "": "<|endoftext|>ab\\xe9"}
    for kind, text in kinds.items():
        assert (
            "".join(page.locator(f"#attention tspan[class='{kind}']").all_text_contents()) == text
        )


def test_the_keyboard_alone(page):
    page.focus("#map")
    for key in ("ArrowUp", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#head-title")).to_have_text("Head 4.6")
    page.focus("#attention")
    page.keyboard.press("ArrowLeft")
    assert page.inner_text("#attention-status").startswith("From ␣drinkat 13")
    page.locator("#paths [data-head='9.6']").first.focus()
    page.keyboard.press("Enter")
    assert page.input_value("#head-picker") == "9.6"


def test_every_figure_has_a_caption_and_downloads_as_svg(page):
    figures = page.locator("figure").all()
    assert len(figures) == 12
    for figure in figures:
        assert figure.locator("figcaption span").inner_text().endswith(".")
        page.wait_for_timeout(150)  # Chromium drops downloads past ten a second
        with page.expect_download() as download:
            figure.locator(".download").click()
        picture = ElementTree.parse(download.value.path()).getroot()
        assert picture.tag.endswith("}svg")
        assert len("".join(picture.itertext())) > 20
        assert "fill: var(" not in Path(download.value.path()).read_text("utf-8")


@pytest.mark.parametrize(
    ("width", "scheme", "paper"), [(375, "dark", "#14171c"), (1366, "light", "#ffffff")]
)
def test_themes_and_widths(browser, report, width, scheme, paper):
    window = {"width": width, "height": 700}
    with opened(browser, report, viewport=window, color_scheme=scheme) as page:
        first, *_ = draw_all(page)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert first.evaluate("plot => plot._fullLayout.paper_bgcolor") == paper
        page.click("#theme")
        assert first.evaluate("plot => plot._fullLayout.paper_bgcolor") != paper


@pytest.mark.parametrize(("n_layers", "n_plots"), [(0, 0), (1, 8), (2, 9)])
def test_small_models(browser, n_layers, n_plots, tmp_path):
    model = samples.attention_only(n_layers=n_layers, positions="rotary")
    qkov.write_report(model, tmp_path / "r.html")
    with opened(browser, tmp_path / "r.html") as page:
        assert len(draw_all(page)) == n_plots
        assert page.locator("#direct tbody tr").count() > 0
        assert page.locator("#paths .path").count() > 1
        assert ("offsets 1 to 39" in page.text_content("main")) == (n_layers > 0)


def test_a_trained_run_shows_its_curves(browser, tmp_path):
    run = Path(__file__).parents[1] / "training" / "format-1"
    qkov.write_report(qkov.load(run), tmp_path / "r.html")
    with opened(browser, tmp_path / "r.html") as page:
        losses = qkov.measure_training(run).to_frame()["loss"].tolist()
        assert drawn(page, "loss").evaluate("plot => plot.data[0].y") == pytest.approx(losses)
        assert "no phase change" in page.inner_text("#training")


def test_tokens_stay_text(browser, tiny, tmp_path):
    text = "".join(samples.HOSTILE)
    qkov.write_report(tiny, tmp_path / "r.html", texts=text, corpus=text)
    with opened(browser, tmp_path / "r.html") as page:
        for place in ("#head-trigrams", "#head-directions", "#direct", "#attention"):
            assert all(t in page.text_content(place) for t in ["</script>", "<b>", "<img␣src=x"])
        assert page.locator("main b, main img").count() == 0


def test_a_long_text_is_cut_to_fit_and_says_so(browser, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("qkov.views.widgets.MOST_WEIGHTS", 9 * 50)
    qkov.write_report(tiny, tmp_path / "r.html", texts=" cat" * 30)
    with opened(browser, tmp_path / "r.html") as page:
        assert page.locator("#attention g").count() == 10
        assert "the first 10 of 31 tokens" in page.inner_text("[data-name=attention]")


def test_views_in_a_notebook_s_page(browser, tmp_path):
    model, text = samples.induction_circuit(), "t1 t2 t3 t4 t2"
    explorer = qkov.explore(model)
    shown = [
        qkov.attention_patterns(model, text).view(),
        qkov.expand_logit(model, text).view(),
        qkov.composition_scores(model, "K").view(),
        explorer.view("head", head="0.0"),
        explorer,
    ]
    cells = "".join(each._repr_html_() for each in shown)
    (tmp_path / "n.html").write_text(f"<!doctype html><meta charset=utf-8>{cells}", "utf-8")
    with opened(browser, tmp_path / "n.html") as page:
        attention, paths, graph, head, whole = (
            page.frame_locator(f"iframe >> nth={i}") for i in range(5)
        )
        expect(attention.locator("#attention-status")).to_contain_text("1.0 looks at t3at 31.00")
        expect(paths.locator(".path").first).to_have_text("token at 3t31.0+9.75")
        graph.locator("[data-head='1.0']").click()
        expect(graph.locator("#graph-status")).to_have_text("0.0 → 1.0: 0.158")
        head.locator("#head-readers").get_by_text("1.0").click()
        expect(head.locator("#head-title")).to_have_text("Head 1.0")
        expect(whole.locator("#findings")).to_contain_text("1.0 is an induction head")
        assert page.locator("iframe").first.bounding_box()["height"] < 400
    assert len(shown[0].html) < 100_000  # Plotly comes only with the views that use it
