"""Singular directions, relations between tokens, and the stream as a channel."""

import pytest
import samples
import torch
from dense import Dense, assert_close, positivity

import qkov


@pytest.fixture(params=samples.KINDS)
def model(request):
    return samples.model_of(request.param)


@pytest.mark.parametrize("kind", ["OV", "QK"])
def test_singular_directions_match_dense(model, kind):
    dense, found = Dense(model), qkov.singular_directions(model, "1.1", kind, k=3, offset=2)
    matrix = dense.ov(1, 1) if kind == "OV" else dense.qk(1, 1, 2)
    assert_close(found.left.T @ found.values.diag() @ found.right, matrix)
    assert_close(found.values, torch.linalg.svdvals(matrix)[: len(found.values)])
    x = (dense.tokens(1) / dense.sigma(dense.tokens(1))).T
    sides = [(found.left @ x, found.left_ids)]
    sides += [(found.right @ (dense.W_U if kind == "OV" else x), found.right_ids)]
    for along, ids in sides:
        assert torch.equal(ids[:, 0], along[:, 1:].topk(3).indices + 1)
        assert torch.equal(ids[:, 1], along[:, 1:].topk(3, largest=False).indices + 1)


@pytest.mark.parametrize("kind", "QKV")
def test_composition_by_direction_matches_dense_and_adds_up(model, kind):
    dense, found = Dense(model), qkov.composition_by_direction(model, "0.1", kind, offset=2)
    reader = {"Q": dense.qk(2, 1, 2), "K": dense.qk(2, 1, 2).T, "V": dense.ov(2, 1)}[kind]
    written = torch.linalg.svd(dense.ov(0, 1))[2][: model.config.d_head]
    assert_close(found.values[:, 2, 1], (written @ reader).norm(dim=1) / reader.norm())
    weights = found.singular_values.square() / found.singular_values.square().sum()
    whole = qkov.composition_scores(model, kind, offset=2).values[0, 1]
    assert_close((found.values.square() * weights[:, None, None]).sum(0).sqrt(), whole)


@pytest.mark.parametrize("n_pairs", [3, 30])
@pytest.mark.parametrize("sign", [1, -1])
def test_relations_and_suppression_match_dense(model, n_pairs, sign, monkeypatch):
    monkeypatch.setattr("qkov.circuits.ranks._SCREEN_STRIDE", 2)  # the vocabulary is tiny
    dense, (sources, targets) = Dense(model), samples.ids(2, n_pairs)
    pairs = torch.stack([sources, targets], dim=1)
    scores = qkov.relation_scores(model, pairs, k=12, suppress=sign < 0).values
    suppression = qkov.copy_suppression(model, k=6).values
    for at in dense.heads:
        full = dense.tokens(at[0]) @ dense.ov(*at) @ dense.W_U
        rows, entries = sign * full[sources], sign * full[sources, targets]
        is_hit = ((rows > entries[:, None]).sum(1) < 12) & (entries > 0)
        assert_close(scores[at], is_hit.double().mean())
        full = full[1:, 1:]
        assert_close(suppression[at], ((full < full.diag()[:, None]).sum(1) < 6).double().mean())


def test_gpt2_s_head_10_7_suppresses_copies(gpt2):
    values = qkov.copy_suppression(gpt2, n_sources=300).values
    assert divmod(int(values.argmax()), 12) == (10, 7)
    assert values[10, 7] > 0.8


def test_gpt2_has_heads_that_map_countries_to_capitals(gpt2):
    countries = "France Germany Italy Japan Russia China Spain Egypt England Greece"
    capitals = "Paris Berlin Rome Tokyo Moscow Beijing Madrid Cairo London Athens"
    pairs = [(f" {a}", f" {b}") for a, b in zip(countries.split(), capitals.split(), strict=True)]
    shuffled = [(a, b) for (a, _), (_, b) in zip(pairs, pairs[3:] + pairs[:3], strict=True)]
    true, false = (qkov.relation_scores(gpt2, p).values.max() for p in (pairs, shuffled))
    assert true >= 0.7 > 0.3 >= false


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ([], "at least one pair"),
        ("ab", "at least one pair"),
        (["ab"], "A pair is"),
        ({"a": " the cat"}, "is 2"),
    ],
)
def test_bad_pairs(tiny, pairs, message):
    with pytest.raises(qkov.InputError, match=message):
        qkov.relation_scores(tiny, pairs)


def test_bigrams_and_copying_through_the_effective_embedding():
    model = samples.family_model("gemma2")
    dense, scores = Dense(model), qkov.copying_scores(model, embedding="auto")
    for at in dense.heads:
        assert_close(scores.values[at], positivity(dense.tokens(at[0]) @ dense.ov(*at) @ dense.W_U))
    x = dense.effective()[[7]]
    logits = 3 * torch.tanh(
        dense.norm(x, dense.weights.unembedding) @ dense.weights.unembedding.W_U / 3
    )
    table = qkov.bigrams(model, [7], k=3, embedding="effective")
    assert_close(table.values, (logits - logits.mean())[:, 1:].topk(3).values)
    assert "effective embedding" in " ".join(table.notes())


@pytest.mark.parametrize("kind", "QKVO")
def test_subspace_overlaps_match_projections(model, kind):
    dense, found = Dense(model), qkov.subspace_overlaps(model, kind)
    later = dense.write(2, 1).T if kind == "O" else dense.read(kind, 2, 1)
    written, read = (x @ torch.linalg.pinv(x) for x in (dense.write(0, 1).T, later))
    assert_close(found.values[0, 1, 2, 1], (written @ read).trace() / written.trace())
    assert_close(found.baseline[2, 1], read.trace() / dense.C.trace())


def test_random_subspaces_overlap_by_the_baseline_and_a_circuit_s_wholly():
    W_Q, W_K, W_V, W_O = torch.randn(4, 2, 12, 64, 8, generator=torch.Generator().manual_seed(0))
    eye = torch.eye(64)
    random = qkov.Model.from_weights(eye, eye, W_Q=W_Q, W_K=W_K, W_V=W_V, W_O=W_O.mT, norm="layer")
    assert_close(qkov.subspace_overlaps(random).excess[0, :, 1].mean(), 0, 0.005)
    found = qkov.subspace_overlaps(samples.induction_circuit())
    assert_close(found.values[0, :, 1], [[1, 0], [0, 0]], 1e-5)
    assert_close(found.baseline[1], [40 / 221, 0], 1e-6)


def test_embedding_spectra_match_dense(model):
    dense, found = Dense(model), qkov.embedding_spectra(model)
    sets = [x - x.mean(0) for x in (dense.W_E, dense.W_U.T)]
    first, second = (x / x.norm() for x in sets)
    assert_close(found.embedding, torch.linalg.svdvals(first) ** 2)
    assert_close(found.unembedding, torch.linalg.svdvals(second) ** 2)
    U, S, _ = torch.linalg.svd(torch.cat([first, second]), full_matrices=False)
    assert_close(found.joint, S**2 / 2)
    assert_close(found.from_embedding[:5], U[:50, :5].square().sum(0), 1e-7)


def test_embeddings_in_separate_subspaces_share_nothing():
    found = qkov.embedding_spectra(samples.induction_circuit())
    assert_close([found.similarity, found.baseline], [0, 39 / 221], 1e-6)


def test_erasers_match_dense(model):
    dense, found = Dense(model), qkov.erasers(model)
    assert_close(
        found.positivity.flatten(), [positivity(dense.ov(*at)) for at in dense.heads], 1e-7
    )
    for cosines, mlp in zip(found.cosines, dense.weights.mlps, strict=True):
        written = mlp.W_out * (1 if mlp.out_gain is None else mlp.out_gain) @ dense.C
        assert_close(cosines, torch.cosine_similarity((dense.fold(mlp) @ mlp.W_in).T, written))


def test_a_head_erases_only_if_it_looks_at_itself():
    eye = torch.eye(99).expand(1, 2, 99, 99)
    W_Q = eye * torch.tensor([300, 0])[:, None, None]
    model = qkov.Model.from_weights(eye[0, 0], eye[0, 0], W_Q=W_Q, W_K=eye, W_V=eye, W_O=-eye)
    assert_close(qkov.erasers(model).values, [[1, 0.02]], 0.01)


def test_gpt2_has_the_published_positivity_of_w_ov_alone(gpt2):
    # As saved in TransformerLens's Main_Demo notebook.
    found = qkov.erasers(gpt2).positivity
    assert_close([found[4, 7], found[1, 11], found[10, 7]], [-0.9984, -0.9997, 0.3981], 1e-4)
