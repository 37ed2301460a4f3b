"""Offsets, rotary frequencies, and induction from weights."""

import math

import pytest
import samples
import torch
from dense import Dense, assert_close

import qkov

REAL = ["openai-community/gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"]


def blind_to_tokens(model):
    """The same model with one vector for every token but the start."""
    W_E = model.weights.stored.embedding.W_E
    W_E.data[1:] = W_E[1].clone()
    return qkov.Model(
        model.name,
        model.config,
        type(model.weights)(model.weights.stored, W_E.dtype, W_E.device),
        model.vocabulary,
    )


@pytest.mark.parametrize("kind", [*samples.KINDS, "learned"])
def test_the_first_layer_s_preference_is_exact_where_tokens_do_not_differ(kind):
    model = blind_to_tokens(samples.model_of(kind))
    run, found = Dense(model).run(torch.tensor([0] + [1] * 39)), qkov.offset_preferences(model)
    for head in range(model.config.n_heads):
        pattern = run.pattern[0, head]
        expected = [sum(pattern[i, i - offset] for i in range(20, 40)) / 20 for offset in range(20)]
        # Only the key after the start token is smeared with another, and it is averaged in.
        tolerance = 0.02 if kind == "smeared" else 1e-9
        assert_close(found.values[0, head], expected, tolerance)
        assert_close(found.start[0, head], pattern[20:, 0].mean(), tolerance)


def three_back():
    """A rotary head whose biases alone peak at offset 3."""
    angles = 3 * 10.0 ** -torch.arange(0, 1, 1 / 8)
    b_Q, b_K = torch.cat([torch.ones(8), torch.zeros(8)]), torch.cat([angles.cos(), angles.sin()])
    W = torch.zeros(1, 1, 5, 16)
    return qkov.Model.from_weights(
        torch.eye(5),
        torch.eye(5),
        W_Q=W,
        W_K=W,
        W_V=W,
        W_O=W.mT,
        b_Q=20 * b_Q[None, None],
        b_K=b_K[None, None],
        positions="rotary",
        rotary_base=10,
        scale=1,
    )


def test_a_rotary_head_that_looks_three_back():
    preferences, pairs = (
        qkov.offset_preferences(three_back()),
        qkov.qk_by_frequency(three_back(), "0.0"),
    )
    assert preferences.to_frame()["favourite_offset"].tolist() == [3]
    assert preferences.values[0, 0, 3] > 0.99
    assert_close(pairs.peak, [3] * 8, 1e-4)
    assert_close(pairs.swing, [20] * 8, 1e-4)
    assert_close(pairs.to_frame()["period"][0], 2 * math.pi, 1e-6)


@pytest.mark.parametrize("kind", ["neox", "llama", "gemma3", "phi3"])
@pytest.mark.parametrize("offset", [2, range(1, 9)])
def test_frequencies_sum_to_the_qk_circuit(kind, offset):
    model = samples.family_model(kind)
    dense, split = Dense(model), qkov.qk_by_frequency(model, "1.1", offset=offset)
    rest = 0 if split.unrotated is None else split.unrotated.dense()
    assert_close(split.pairs.dense().sum(0) + rest, dense.qk(1, 1, offset))
    pair = [1, 1 + len(split.frequencies)]
    turn = dense.relative(1, offset)[pair][:, pair]
    expected = dense.read("Q", 1, 1)[:, pair] @ turn @ dense.read("K", 1, 1)[:, pair].T
    assert_close(split.pairs[1].dense(), expected)


@pytest.mark.parametrize(
    ("offset", "message"),
    [(4, "sliding window of 4"), (range(3, 1), "must rise"), (-1, "at least 0"), (1.5, "whole")],
)
def test_offsets_that_cannot_be(offset, message):
    with pytest.raises(qkov.InputError, match=message):
        samples.family_model("gemma2").head("0.0").qk(offset)


def test_results_name_the_offsets_that_a_window_leaves():
    model, many = samples.family_model("gemma2"), range(1, 51)
    assert qkov.qk_by_frequency(model, "0.0", offset=many).offset == range(1, 4)
    assert qkov.circuit_rows(model, "2.0", "QK", [1], offset=many).offset == range(1, 4)
    assert "any sliding window" in qkov.induction_test(model, "0.0").notes()[1]


def test_the_qk_trace_ignores_a_scale_that_the_qk_norm_removes():
    reference, traces = samples.hf_model("qwen3", attention_bias=False), []
    for _ in range(2):
        reference.model.layers[1].self_attn.q_proj.weight.data *= 10
        traces.append(qkov.measure_training(qkov.load(reference), samples.ids(2, 40)).qk_trace)
    torch.testing.assert_close(*traces, rtol=1e-3, atol=1e-3)


def test_a_key_outside_the_window_has_no_score():
    with pytest.raises(qkov.InputError, match=r"sliding window.*from 3 to 6"):
        qkov.expand_score(samples.family_model("gemma2"), samples.ids(7), "0.0", 6, 2)


def test_a_hand_built_circuit_is_found_and_its_halves_are_not():
    model = samples.induction_circuit()
    found = qkov.induction_scores(model)
    assert_close(found.previous_token[0, 0], 1, 1e-4)
    assert found.values[1, 0] > 1
    assert found.values.count_nonzero() == 1
    assert found.to_frame()["fed_by"].dropna().tolist() == ["0.0"]
    first, second = model.weights.stored.attention
    second.W_O.neg_()  # it suppresses what it finds
    assert qkov.induction_scores(model).values.max() < 1e-3
    second.W_O.neg_()
    first.W_Q[0] = 30 * first.W_K[0]  # the first head looks at its own position
    assert qkov.induction_scores(model).values.max() < 1e-3


def test_smeared_keys_make_a_head_its_own_feeder():
    eye = torch.eye(20)[None, None]
    weights = {"W_Q": 40 * eye, "W_K": eye, "W_V": eye, "W_O": eye}
    scores = [
        qkov.induction_scores(
            qkov.Model.from_weights(eye[0, 0], eye[0, 0], **weights, smear=smear)
        ).values
        for smear in (torch.tensor([[-9.0]]), torch.tensor([[30.0]]), None)
    ]
    assert scores[0] > 1 > 1e-3 > scores[1] > scores[2] == 0


@pytest.mark.parametrize("kind", samples.KINDS)
def test_every_family_has_induction_scores(kind):
    model = samples.model_of(kind)
    scores = qkov.induction_scores(model).values
    assert scores[0].eq(0).all() != (kind == "smeared")
    assert 0 < scores.max() < qkov.induction_scores(samples.induction_circuit()).values.max() / 2


def test_real_induction_heads_are_found_from_weights(pretrained):
    n_true = n_found = 0
    for model in map(pretrained, REAL):
        probes, found = qkov.probe_heads(model), qkov.induction_scores(model)
        measured = probes.prefix_matching.flatten()
        is_true, is_clear = measured > 0.6, (measured > 0.6) | (measured < 0.3)
        top = found.values.flatten()[is_clear].topk(int(is_true.sum())).indices
        n_true, n_found = n_true + len(top), n_found + int(is_true[is_clear][top].sum())
        assert probes.previous_token.argmax() in found.previous_token.flatten().topk(3).indices
    assert n_true >= 15
    assert n_found >= 0.9 * n_true
