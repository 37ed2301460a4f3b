"""Copying, composition, the induction test and virtual weights."""

import pytest
import samples
import torch
from dense import Dense, assert_close, positivity

import qkov


@pytest.fixture(params=samples.KINDS)
def model(request):
    return samples.model_of(request.param)


def test_copying_matches_dense(model):
    dense, scores, shares = Dense(model), qkov.copying_scores(model), qkov.self_copying(model, k=4)
    for at in dense.heads:
        full = dense.W_E @ dense.ov(*at) @ dense.W_U
        assert_close(scores.values[at], positivity(full))
        assert_close(scores.eigenvalues[at].sum().real, full.trace())
        full = (dense.tokens(at[0]) @ dense.ov(*at) @ dense.W_U)[1:, 1:]  # token 0 is special
        n_above = (full > full.diag()[:, None]).sum(1).where(full.diag() > 0, 50)
        assert_close(shares.diagonal[at], (full.diag() > 0).double().mean())
        assert_close(shares.top_1[at], (n_above == 0).double().mean())
        assert_close(shares.top_k[at], (n_above < 4).double().mean())


@pytest.mark.parametrize("kind", "QKV")
@pytest.mark.parametrize(("offset", "said"), [(3, "offset 3"), (range(2, 9), "offsets 2 to 8")])
def test_composition_matches_dense(model, kind, offset, said):
    dense, scores = Dense(model), qkov.composition_scores(model, kind, offset=offset)
    expected = torch.zeros_like(scores.values)
    for writer in dense.heads:
        for reader in [at for at in dense.heads if at[0] > writer[0]]:
            qk = dense.qk(*reader, offset)
            a, b = dense.ov(*writer), {"Q": qk, "K": qk.T, "V": dense.ov(*reader)}[kind]
            expected[*writer, *reader] = (a @ b).norm() / (a.norm() * b.norm())
    assert_close(scores.values, expected)
    assert_close(scores.excess, (expected - scores.baseline) * (expected > 0))
    is_rotary = model.config.positions == "rotary" and kind != "V"
    assert (said in " ".join(scores.notes())) == is_rotary


@pytest.mark.parametrize("d_head", [1, 3])
def test_the_erratum_s_example(d_head):
    e1, e2, e3 = torch.eye(3)[:, :, None] * torch.eye(d_head)[0]
    W_Q, W_K, W_V, W_O = (
        torch.stack(pair)[:, None] for pair in [(e1, e3), (e1, e2), (e1, e2), (e2, e3)]
    )
    model = qkov.Model.from_weights(
        torch.eye(3), torch.eye(3), W_Q=W_Q, W_K=W_K, W_V=W_V, W_O=W_O.mT
    )
    assert_close(
        [qkov.composition_scores(model, k).values[0, 0, 1, 0] for k in "QKV"], [0, 1, 1], 1e-6
    )


def test_the_baseline_is_what_gaussian_weights_score():
    generator = torch.Generator().manual_seed(0)
    W_Q, W_K, W_V, W_O = torch.randn(4, 2, 12, 128, 32, generator=generator)
    model = qkov.Model.from_weights(
        torch.eye(128), torch.eye(128), W_Q=W_Q, W_K=W_K, W_V=W_V, W_O=W_O.mT
    )
    scores = qkov.composition_scores(model, "K")
    assert_close(scores.values[0, :, 1].mean(), scores.baseline, 1e-3)


def test_induction_test_matches_dense(model):
    dense, test = Dense(model), qkov.induction_test(model, "0.1")
    for at in dense.heads:
        matching = dense.tokens(1) @ dense.qk(*at, range(1, 51)) @ (dense.W_E @ dense.ov(0, 1)).T
        assert_close(test.qk[at], positivity(matching) if at[0] else 0)
    assert list(test.to_frame()["layer"].unique()) == [1, 2]


def test_a_hand_built_induction_circuit_and_its_pruned_heads():
    model = samples.induction_circuit()
    test, keys = qkov.induction_test(model, "0.0"), qkov.composition_scores(model, "K").values
    assert_close(test.ov, [[0, 0], [1, 0]], 1e-5)
    assert_close(test.qk, [[0, 0], [1, 0]], 1e-5)
    assert_close(keys[0, :, 1], [[40**-0.5, 0], [0, 0]], 1e-6)
    assert_close(qkov.self_copying(model).top_1, [[0, 0], [1, 0]])
    assert qkov.skip_trigrams(model, "1.1").scores.eq(0).all()


def test_virtual_weights_match_dense():
    model = samples.family_model("llama")
    dense = Dense(model)
    mlps, W_O = dense.weights.mlps, dense.raw("W_O", 0, 3)
    cases = {
        ("0.3", "2.2.k"): W_O @ dense.read("K", 2, 2),
        ("0.3", "mlp.0.gate"): W_O @ dense.fold(mlps[0]) @ mlps[0].W_gate,
        ("mlp.0", "mlp.1"): mlps[0].W_out @ dense.fold(mlps[1]) @ mlps[1].W_in,
        ("mlp.2", "unembed"): mlps[2].W_out @ dense.W_U,
        ("embed", "0.0.v"): dense.W_E @ dense.read("V", 0, 0),
    }
    for ends, expected in cases.items():
        weights = qkov.virtual_weights(model, *ends, k=5)
        assert_close(weights.matrix.dense(), expected)
        strongest = expected.flatten()[expected.abs().flatten().topk(5).indices]
        assert_close(weights.to_frame()["weight"].tolist(), strongest)


@pytest.mark.parametrize(
    ("family", "writer", "reader", "message"),
    [
        ("gpt2", "1.0", "1.1.q", "before"),
        ("gpt2", "mlp.1", "mlp.1", "before"),
        ("neox", "1.0", "mlp.1", "before"),
        ("neox", "position", "unembed", "rotary"),
        ("gpt2", "embed", "mlp.0.gate", "no gate"),
        ("gpt2", "embed", "1.1", "not a reader"),
        ("gpt2", "embedding", "unembed", "not a writer"),
    ],
)
def test_virtual_weights_that_do_not_exist(family, writer, reader, message):
    with pytest.raises(qkov.InputError, match=message):
        qkov.virtual_weights(samples.family_model(family), writer, reader)


# As saved in TransformerLens's Main_Demo notebook.
PUBLISHED = {
    (11, 3): 0.9995, (11, 11): 0.9974, (4, 11): 0.9528, (5, 1): 0.5324, (5, 5): 0.8158,
    (6, 9): 0.8159, (7, 2): 0.5152, (7, 10): 0.6739, (9, 6): 0.5869, (9, 9): 0.2551,
    (10, 0): 0.9707, (10, 7): -0.1083, (11, 10): 0.9945, (4, 7): -0.9985, (1, 11): -0.9986,
}  # fmt: skip


def test_gpt2_has_the_published_copying_scores(gpt2):
    values = qkov.copying_scores(gpt2).values
    assert_close([values[at] for at in PUBLISHED], list(PUBLISHED.values()), 1e-4)
    assert (int((values > 0.9).sum()), int((values < -0.9).sum())) == (35, 12)


def test_copying_scores_of_another_embedding_are_not_reused():
    model = samples.family_model("gpt2")
    given = qkov.induction_test(model, "0.0", copying=qkov.copying_scores(model))
    assert_close(given.ov, qkov.copying_scores(model, embedding="auto").values)
