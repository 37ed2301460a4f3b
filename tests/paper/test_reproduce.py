import json
import sys

import pytest
import torch
from dense import assert_close
from pages import draw_all, opened

import qkov
from qkov.cli.app import main
from qkov.loading import checkpoint
from qkov.paper import two_layers
from qkov.paper.zero_layers import _smoothed
from qkov.training.sources import standard_library

# These say that something is absent or exact, which is true of any weights.
TRUE_UNTRAINED = {
    "One layer is exactly bigrams plus skip-trigrams",
    "Gaussian weights do not copy",
    "One layer has no induction head",
    "Induction does not need other K edges",
}


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("untrained")
    files = [argument for f in standard_library().files[::12] for argument in ("--corpus", str(f))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["qkov", "reproduce", "-o", str(folder), "--steps", "0", *files])
        with pytest.raises(SystemExit) as stop:
            main()
    return folder, stop.value.code


def test_claims_about_learned_structure_fail_on_untrained_models(untrained):
    folder, code = untrained
    claims = json.loads((folder / "claims.json").read_text(), parse_constant=pytest.fail)
    assert (code, len(claims)) == (1, 22)
    assert {claim["claim"] for claim in claims if claim["holds"]} == TRUE_UNTRAINED
    assert all({"claim", "measured", "threshold", "holds"} <= claim.keys() for claim in claims)
    assert [qkov.load(folder / f"{n}L").config.n_layers for n in range(3)] == [0, 1, 2]


def test_the_page_shows_failures_as_failures(untrained, browser):
    with opened(browser, untrained[0] / "report.html") as page:
        assert page.inner_text("#verdict").startswith("4 of 22 claims hold")
        assert page.locator("td", has_text="FAILS").count() == 18
        assert len(draw_all(page)) == 15


@pytest.mark.xdist_group("grown")
def test_a_short_real_training_grows_an_induction_circuit(grown):
    held_out = checkpoint.read_held_out(grown)[:64]
    section = two_layers.section(qkov.load(grown), held_out, seed=0)
    claims = {claim.claim: claim for claim in section.claims}
    # How far this one has grown varies with the processor's rounding. Chance is 0.03.
    assert claims.pop("There is an induction head").measured > 0.25
    assert [name for name, claim in claims.items() if not claim.holds] == []
    history = qkov.measure_training(grown, held_out)
    assert history.phase_change is not None
    assert history.in_context[-1].score < history.in_context[0].score - 0.2


def test_kneser_ney_by_hand():
    counts = torch.tensor([[3.0, 1, 0], [0, 2, 0], [0, 0, 0]]).double()
    versatility = torch.tensor([2, 3, 1]) / 6  # distinct predecessors, plus one
    expected = [(torch.tensor([2.25, 0.25, 0]) + 1.5 * versatility) / 4, versatility]
    assert_close(_smoothed(counts)[[0, 2]], torch.stack(expected), 1e-7)
