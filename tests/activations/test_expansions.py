"""Logits, neurons and attention scores as sums; virtual heads; patterns."""

from collections import Counter

import pytest
import samples
import torch
from dense import Dense, assert_close
from hypothesis import given
from hypothesis import strategies as st

import qkov

PROMPT = "After John and Mary went to the store, John gave a bottle of milk to"
REAL = ["openai-community/gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
small_models = st.builds(
    samples.attention_only,
    seed=st.integers(0, 99),
    n_layers=st.integers(0, 3),
    n_heads=st.integers(1, 3),
    positions=st.sampled_from(["learned", "shortformer", "rotary"]),
    norm=st.sampled_from(["layer", "rms", "none"]),
)


def assert_adds_up(terms, real):
    terms = torch.tensor(terms.tolist(), dtype=torch.float64)
    assert_close(terms.sum(), real, 1e-3 + 1e-5 * float(terms.abs().sum()))


def check_against_enumeration(model, ids, max_paths):
    """Listed paths have their true values, and the remainder is the sum of the true others."""
    dense = Dense(model)
    run = dense.run(ids)
    unlisted = dense.paths(run, target=3)
    expansion = qkov.expand_logit(model, ids, 3, max_paths=max_paths)
    for path in expansion.paths:
        if path.heads:
            expected = unlisted.pop((path.source, path.heads))
            assert_close(path.by_position, expected)
            assert_close(path.value, expected.sum())
        elif path.source != "bias":
            source = dense.sources(run, model.config.n_layers)[path.source]
            assert_close(path.value, source[-1] @ dense.W_U[:, 3] / run.final_sigma[-1, 0])
    remainder = torch.zeros_like(expansion.remainder)
    for (_, heads), by_position in unlisted.items():
        remainder[len(heads), *heads[-1]] += by_position.sum()
    assert_close(expansion.remainder, remainder)
    real = run.uncapped[-1, 3] - run.uncapped[-1].mean()
    for by in ("path", "component", "order"):
        assert_close(expansion.to_frame(by)["logit"].sum(), real)
    return expansion, unlisted


@given(small_models, st.integers(1, 6))
def test_a_small_model_lists_every_path(model, length):
    _, unlisted = check_against_enumeration(model, samples.ids(length), None)
    assert not unlisted


@pytest.mark.parametrize("kind", samples.KINDS)
@pytest.mark.parametrize("max_paths", [0, 7])
def test_a_narrow_search_keeps_an_exact_remainder(kind, max_paths, monkeypatch):
    monkeypatch.setattr("qkov.activations.path_search._MIN_TAILS", 1)
    expansion, unlisted = check_against_enumeration(
        samples.model_of(kind), samples.ids(5), max_paths
    )
    assert sum(len(path.heads) > 1 for path in expansion.paths) == max_paths
    assert min(len(heads) for _, heads in unlisted) == 2


def test_the_search_finds_the_strongest_paths_of_a_deep_model():
    model = samples.attention_only(n_layers=6, n_heads=3)
    expansion, unlisted = check_against_enumeration(model, samples.ids(4), 10)
    weakest = min(abs(path.value) for path in expansion.paths if len(path.heads) > 1)
    assert len(unlisted) > 8000
    assert weakest >= max(abs(terms.sum()) for terms in unlisted.values())


def test_the_default_target_a_rival_and_an_earlier_position():
    model, ids = samples.family_model("gpt2"), samples.ids(6)
    logits = model(ids)[0, 3]
    expansion = qkov.expand_logit(model, ids, versus=5, position=3)
    assert_close(expansion.to_frame()["logit"].sum(), logits.max() - logits[5])


@pytest.mark.parametrize("kind", [*samples.FAMILIES, "neox-serial"])
@pytest.mark.parametrize("layer", [0, 2])
def test_a_neuron_s_paths_sum_to_its_preactivation(kind, layer):
    model, ids = samples.family_model(kind), samples.ids(6)
    frame = qkov.expand_neuron(model, ids, layer, 4, position=-2).to_frame()
    assert_close(frame["preactivation"].sum(), Dense(model).run(ids).mlp_pre[layer][-2, 4])
    assert frame["order"].max() == layer + (kind != "neox")


def test_an_induction_circuit_is_explained_by_its_one_path():
    model, text = samples.induction_circuit(), "t1 t2 t3 t4 t2"
    frame = qkov.expand_logit(model, text).to_frame()
    [row] = frame[frame["logit"].abs() > 1e-4].itertuples()
    assert (row.path, row.token, row.positions) == ("token → 1.0 → logit", "t3", [3])
    assert_close(row.logit, 10 * (1 - 1 / 40), 1e-4)
    frame = qkov.expand_score(model, text, "1.0").to_frame()
    [row] = frame[frame["score"].abs() > 1e-4].itertuples(index=False)
    assert row == ("token", "0.0", pytest.approx(30), "K")


@pytest.mark.parametrize("kind", [*samples.KINDS, "learned", "rotary"])
def test_score_terms_match_dense(kind):
    model, ids, at = samples.model_of(kind), samples.ids(7), (2, 1)
    ids[0] = 0
    dense = Dense(model)
    run = dense.run(ids)
    streams = dense.sources(run, 2) | {f"{i}.{h}": x for (i, h), x in run.out.items() if i < 2}

    def parts(side):
        parts = {n: x / run.sigma[2] @ dense.read(side, *at) for n, x in streams.items()}
        parts["bias"] = parts["bias"] + dense.constant(side, *at)
        if kind == "shortformer":
            parts["position"] = dense.weights.embedding.W_pos[:7] @ dense.raw(f"W_{side}", *at)
        return {n: x / dense.own_scale(side, run.resid[2], *at) for n, x in parts.items()}

    def term(row, key):
        q, k = queries[row.query_source][5], dense.smeared(keys[row.key_source], *at)[key]
        return model.head(at).scale * q @ dense.relative(2, 5 - key, length=7) @ k

    queries, keys = parts("Q"), parts("K")
    raw, relative = (qkov.expand_score(model, ids, at, 5, 2, relative=r).to_frame() for r in (0, 1))
    others = [j for j in (1, 3, 4, 5) if dense.sees(2, 5 - j)]
    assert_close(qkov.expand_score(model, ids, at, 5, 2).attention, run.pattern[at][5, 2])
    assert len(raw) == len(queries) ** 2
    assert_close(raw["score"].sum(), run.scores[at][5, 2])
    for row, other in zip(raw.itertuples(), relative.itertuples(), strict=True):
        assert_close(row.score, term(row, 2))
        assert_close(other.score, term(row, 2) - sum(term(row, j) for j in others) / len(others))
    kinds = raw.set_index(["query_source", "key_source"])["composition"]
    pairs = [("token", "bias"), ("0.0", "token"), ("token", "1.1"), ("0.1", "1.0")]
    assert [kinds[pair] for pair in pairs] == ["none", "Q", "K", "Q and K"]


@pytest.mark.parametrize("name", REAL)
def test_real_models_add_up(pretrained, name):
    model = pretrained(name)
    run = model.run(PROMPT, keep=["scores.5.3", "mlp_pre.4"])
    logits = run.logits[0, -1]
    assert_adds_up(
        qkov.expand_logit(model, PROMPT).to_frame()["logit"], logits.max() - logits.mean()
    )
    score = qkov.expand_score(model, PROMPT, "5.3", query=9, key=3).to_frame()["score"]
    assert_adds_up(score, run["scores.5.3"][0, 9, 3])
    neuron = qkov.expand_neuron(model, PROMPT, 4, 7).to_frame()["preactivation"]
    assert_adds_up(neuron, run["mlp_pre.4"][0, -1, 7])


def test_gpt2_s_name_movers(gpt2):
    expansion = qkov.expand_logit(gpt2, PROMPT, target=" Mary", versus=" John")
    effects = [expansion.direct_effects[at] for at in [(9, 9), (9, 6), (10, 7)]]
    assert_close(effects, [2.07, 1.68, -1.66], 0.005)
    strongest = expansion.to_frame().query("order == 1").head(3)
    assert set(strongest["head"]) == {"9.9", "9.6", "10.7"}
    assert set(strongest["token"]) == {" Mary"}


def test_gpt2_s_induction_head_finds_its_key_through_4_11(gpt2):
    ids, totals = qkov.repeated_tokens(gpt2).ids[0], Counter()
    for query in range(27, 51, 2):
        terms = qkov.expand_score(gpt2, ids, "5.5", query, query - 24, relative=True)
        totals.update(dict(zip(terms.sources, terms.values.sum(0).tolist(), strict=True)))
    assert max(totals, key=lambda source: abs(totals[source])) == "4.11"


@pytest.mark.parametrize("kind", samples.KINDS)
def test_virtual_heads_match_dense(kind):
    model, rows = samples.model_of(kind), [samples.ids(6), samples.ids(3, seed=1)]
    dense = Dense(model)
    runs = [dense.run(row) for row in rows]
    chain, A = qkov.virtual_head(model, "0.1", "1.0", "2.1"), runs[0].pattern
    ov = dense.ov(0, 1) @ dense.ov(1, 0) @ dense.ov(2, 1)
    assert_close(chain.ov().dense(), ov)
    assert_close(chain.full_ov().dense(), dense.W_E @ ov @ dense.W_U)
    assert_close(chain.pattern(rows[0])[0], A[2, 1] @ A[1, 0] @ A[0, 1])

    def effect(run, writer, reader):
        moved = run.pattern[reader] @ (run.out[writer] / run.sigma[reader[0]]) @ dense.ov(*reader)
        moved = moved / run.out_sigma[reader[0]]
        return (moved / run.final_sigma @ dense.W_U)[:-1].gather(1, run.ids[1:, None]).sum()

    effects = qkov.rank_virtual_heads(model, rows).values
    for writer, reader in [((0, 1), (1, 0)), ((0, 0), (2, 1)), ((1, 1), (2, 0))]:
        assert_close(effects[*writer, *reader], sum(effect(r, writer, reader) for r in runs) / 7)


@pytest.mark.parametrize("kind", samples.KINDS)
def test_patterns_match_dense(kind):
    model, ids = samples.model_of(kind), samples.ids(6)
    dense, patterns = Dense(model), qkov.attention_patterns(model, ids)
    run = dense.run(ids)
    for at in dense.heads:
        assert_close(patterns.patterns[at], run.pattern[at])
        assert_close(patterns.value_weighted[at], run.pattern[at] * run.v[at].norm(dim=1))
        logits = run.out[at] / run.final_sigma @ dense.W_U
        assert_close(patterns.logit_effect[at], [*logits[range(5), ids[1:]], 0])


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda m: qkov.expand_logit(m, "the cat", " sat on"), "is 2: 0:' sat' 1:' on'"),
        (lambda m: qkov.expand_logit(m, "the cat", versus=""), "is 0"),
        (lambda m: qkov.expand_logit(m, "the cat", position=3), "0 to 2.*2:' cat'"),
        (lambda m: qkov.expand_logit(m, ["the", "cat"]), "one text"),
        (lambda m: qkov.expand_score(m, "the cat", "1.0", 9, 0), "0 to 2.*2:' cat'"),
        (lambda m: qkov.expand_score(m, "the cat", "1.0", 1, 2), "after the query.*0 to 1"),
        (lambda m: qkov.expand_score(m, "the", "1.0", 1, 1, relative=True), "another key"),
        (lambda m: qkov.expand_neuron(m, "the", 0, 96), "0 to 95"),
        (lambda m: qkov.virtual_head(m, "1.0", "1.1"), "later layer"),
        (
            lambda m: qkov.expand_logit(samples.attention_only(0, 9), [1], max_paths=10**9),
            "at most",
        ),
    ],
)
def test_bad_requests(tiny, act, message):
    with pytest.raises(qkov.InputError, match=message):
        act(tiny)


def test_without_a_start_token_every_other_key_counts():
    model, ids = samples.attention_only(), samples.ids(4)
    scores = Dense(model).run(ids).scores[1, 0][3]
    relative = qkov.expand_score(model, ids, "1.0", 3, 1, relative=True).values.sum()
    assert_close(relative, scores[1] - scores[[0, 2, 3]].mean())


def test_virtual_heads_read_files_in_windows_that_fit(tiny, tmp_path, monkeypatch):
    (path := tmp_path / "long.txt").write_text(samples.PROSE * 9)
    whole, limit = qkov.rank_virtual_heads(tiny, path), len(tiny.heads) * tiny.config.d_model * 5
    for module in ("errors", "activations.virtual_heads"):
        monkeypatch.setattr(f"qkov.{module}.MAX_NUMBERS", limit)
    cut = qkov.rank_virtual_heads(tiny, path)
    assert (cut.window, cut.n_tokens) == (5, whole.n_tokens)
