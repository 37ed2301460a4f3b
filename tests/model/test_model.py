import pytest
import samples
import torch
from dense import Dense, assert_close
from hypothesis import given
from hypothesis import strategies as st

import qkov


def zero_head_1_in_place(x):
    x[:, 1] = 0


@given(
    st.integers(0, 3),
    st.sampled_from(["learned", "shortformer", "rotary", "none"]),
    st.sampled_from(["layer", "rms", "none"]),
    st.sampled_from([1, 2, 4]),
    st.sampled_from([0, 6]),
)
def test_forward_pass_matches_dense(n_layers, positions, norm, n_kv_heads, d_mlp):
    model = samples.attention_only(
        0, n_layers, 4, positions, norm, n_kv_heads=n_kv_heads, d_mlp=d_mlp
    )
    ids = samples.ids(7)
    expected, run = Dense(model).run(ids), model.run(ids)
    scale = float(expected.logits.abs().max())
    assert_close(run.logits[0], expected.logits, 1e-9 * scale)
    assert_close(run.loss, expected.losses.mean(), 1e-9 * scale)


@pytest.mark.parametrize("kind", samples.KINDS)
def test_circuits_match_dense(kind):
    model = samples.model_of(kind)
    dense = Dense(model)
    assert_close(model.W_E, dense.W_E)
    assert_close(model.W_U, dense.W_U)
    for at in dense.heads:
        head = model.head(at)
        assert_close(head.qk(offset=3).dense(), dense.qk(*at, 3))
        assert_close(head.ov().dense(), dense.ov(*at))
        assert_close(head.full_ov().dense(), dense.W_E @ dense.ov(*at) @ dense.W_U)
        for embedding in ("raw", "effective", "auto"):
            queries = keys = x = dense.tokens(at[0], embedding)
            if model.config.qk_norm != "none":
                queries, keys = (x / dense.sigma(x) / dense.own_scale(s, x, *at) for s in "QK")
            expected = queries @ dense.qk(*at, range(2, 9)) @ keys.T
            assert_close(head.full_qk(range(2, 9), embedding=embedding).dense(), expected)
            assert_close(head.full_ov(embedding=embedding).dense(), x @ dense.ov(*at) @ dense.W_U)


def test_the_qk_circuit_at_an_offset_gives_the_real_score():
    weights = {n: w for n, w in samples.random_weights(W_pos=False).items() if n[0] == "W"}
    model, ids = qkov.Model.from_weights(**weights, positions="rotary"), samples.ids(9)
    head, scores = model.head("0.1"), model.run(ids, keep="scores")["scores.0.1"][0]
    assert_close(head.scale * head.full_qk(offset=5).dense()[ids[7], ids[2]], scores[7, 2])


@pytest.mark.parametrize("kind", samples.KINDS)
def test_keeping_everything_changes_nothing(kind):
    model, ids = samples.model_of(kind), samples.ids(6)
    sites = [s for s in qkov.SITES if model.config.d_mlp or not s.startswith("mlp")]
    run, expected = model.run(ids, keep=sites), Dense(model).run(ids)
    assert_close(run.logits[0], expected.logits)
    assert_close(run["pattern"][2, 0, 1], expected.pattern[2, 1])
    assert_close(run["head_out", 1, 1][0], expected.z[1, 1] @ Dense(model).raw("W_O", 1, 1))
    assert_close(run["v.-1.1"][0], expected.v[2, 1])
    assert_close(run["final_scale"][0], expected.final_sigma)


@pytest.mark.parametrize(
    "edit",
    [
        {"z.1.1": 0},
        {("head_out", 1, 1): lambda x: 0 * x},
        {"pattern.1.1": torch.zeros(6, 6)},
        {"v.1": zero_head_1_in_place},
    ],
)
def test_edits_reach_one_query_head_only(edit):
    model, ids = samples.family_model("llama"), samples.ids(6)
    expected = Dense(model).run(ids, results={(1, 1): torch.zeros(1).double()})
    assert_close(model.run(ids, edit=edit).logits[0], expected.logits)


def test_frozen_patterns_and_scales_make_the_model_affine():
    model = samples.attention_only()
    run = model.run(samples.ids(5), keep=["resid.0", "pattern", "attn_scale", "final_scale"])
    frozen = {f"{s}.{i}": run[s, i] for s in ("pattern", "attn_scale") for i in range(2)}
    frozen["final_scale"] = run["final_scale"]
    at = [
        model.run(run.ids, edit=frozen | {"resid.0": c * run["resid.0"]}).logits for c in range(3)
    ]
    assert_close(at[1], run.logits)
    assert_close(at[2] - at[1], at[1] - at[0])


def test_unequal_texts_give_the_same_numbers_together_as_alone(tiny):
    texts = ["the cat sat on the mat", "a dog"]
    together, alone = tiny.run(texts), [tiny.run(text) for text in texts]
    for logits, n, run in zip(together.logits, together.lengths, alone, strict=True):
        assert_close(logits[:n], run.logits[0], 1e-5)
    counts = together.lengths - 1
    assert_close(
        together.loss, torch.stack([r.loss for r in alone]) @ (counts / counts.sum()), 1e-5
    )


def test_gradients_match_finite_differences():
    weights, ids = samples.random_weights(d_mlp=6), samples.ids(2, 5)

    def loss(W_K):
        return qkov.Model.from_weights(**weights | {"W_K": W_K}, norm="layer").run(ids).loss

    assert torch.autograd.gradcheck(loss, weights["W_K"].requires_grad_(), fast_mode=True)


def test_what_a_head_hands_out_cannot_change_the_model():
    model, ids = samples.attention_only(norm="none"), samples.ids(5)
    before, head = model(ids), model.head("0.0")
    for tensor in (head.W_V, head.W_O, head.qk().left, head.ov().right, model.W_E, model.W_U):
        tensor.zero_()
    assert torch.equal(model(ids), before)


def test_head_names(tiny):
    assert {str(tiny.head(h)) for h in ["1.2", "L1H2", "l1h2", (1, 2), [1, 2]]} == {"1.2"}


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda m: m.head("3.0"), r"heads 0\.0 to 2\.2"),
        (lambda m: m.head((0, -1)), "out of range"),
        (lambda m: m.head(1.1), "not a head"),
        (lambda m: m.head("0.0").qk(-1), "offset"),
        (lambda m: m.run("a", keep="patern"), "'pattern'"),
        (lambda m: m.run("a", keep="pattern.3"), "0 to 2"),
        (lambda m: m.run("a", keep="resid.0.1"), "resid.LAYER"),
        (lambda m: m.run("a", keep="z.0.0")["z.0.1"], "did not keep"),
        (lambda m: m.run("a", edit={"z.0": torch.ones(5)}), r"shape \[5\]"),
        (lambda m: m.run([1]).loss, "no token to predict"),
    ],
)
def test_bad_requests(tiny, act, message):
    with pytest.raises(qkov.InputError, match=message):
        act(tiny)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"W_O": torch.ones(2, 2, 10, 4)}, r"W_O must have shape .* \[2, 2, 4, 10\]"),
        ({"W_V": None}, "needs W_V"),
        ({"W_q": torch.ones(1)}, "'W_q'"),
        ({"positions": "rotary"}, "W_pos"),
        ({"norm": "batch"}, "'batch'"),
    ],
)
def test_bad_hand_built_weights(change, message):
    with pytest.raises(qkov.InputError, match=message):
        qkov.Model.from_weights(**samples.random_weights() | change)


@pytest.mark.parametrize("edit", [{"scores.0": 0}, {"scores.0": torch.neg}, {"pattern.0": 0.1}])
def test_no_edit_lets_a_query_see_later_tokens(edit):
    model, ids = samples.attention_only(), samples.ids(6)
    assert_close(model.run(ids, edit=edit).logits[0, :3], model.run(ids[:3], edit=edit).logits[0])


def test_integer_tensors_serve_as_indices(tiny):
    one = torch.tensor(1)
    assert str(tiny.head((one, one))) == "1.1"
    assert qkov.expand_score(tiny, "the cat", "1.1", query=one + 1, key=one).key == 1


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda m: m({"input_ids": [1, 2]}), "input_ids"),
        (lambda m: m.run("a", keep=True), "site"),
        (lambda m: m.run("a", edit=print), "maps addresses"),
        (lambda m: m.run("a", edit={"z.0": "mean"}), "'mean'"),
        (lambda m: qkov.copying_scores("gpt2"), "qkov.load"),
        (lambda m: qkov.bigrams(m, corpus="novels/emma.txt"), "qkov.Corpus"),
        (lambda m: qkov.skip_trigram_bugs(m, "0.0", None), "as a corpus"),
        (lambda m: m.head("0.0").ov()[99], "Cannot index"),
    ],
)
def test_things_of_the_wrong_kind(tiny, act, message):
    with pytest.raises(qkov.InputError, match=message):
        act(tiny)
