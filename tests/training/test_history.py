import pytest
import samples
import torch
from dense import Dense, assert_close

import qkov
from qkov.circuits.mean_field import sample_tokens
from qkov.circuits.qk_traces import qk_traces

WINDOWS = samples.ids(4, 40)


def test_the_in_context_score_of_a_short_context():
    model = samples.attention_only()
    zero = {(1, 0): torch.zeros(1).double()}
    losses = torch.stack([Dense(model).run(ids, zero).losses for ids in WINDOWS])
    differences = losses[:, 29:].mean(1) - losses[:, :2].mean(1)  # positions 30 to 39, and 1 and 2
    measured = qkov.in_context_learning(model, WINDOWS, ablate=["1.0"])
    assert_close(
        [measured.score, measured.standard_error], [differences.mean(), differences.std() / 2]
    )
    assert_close(measured.to_frame()["loss"].tolist(), losses.mean(0))


def test_a_long_context_uses_the_paper_s_positions():
    weights = samples.random_weights(W_pos=False)
    model, ids = (
        qkov.Model.from_weights(**weights, positions="rotary", norm="rms"),
        samples.ids(3, 512),
    )
    log_p = model(ids).log_softmax(2)
    expected = log_p[range(3), 49, ids[:, 50]] - log_p[range(3), 499, ids[:, 500]]
    assert_close(qkov.in_context_learning(model, ids).score, expected.mean())


@pytest.mark.parametrize("kind", samples.KINDS)
def test_qk_traces_match_dense(kind):
    model = samples.model_of(kind)
    dense, previous = Dense(model), qkov.probe_heads(model).previous_token
    moved = sum(previous[at] * dense.W_E @ dense.ov(*at) for at in dense.heads if at[0] < 2)
    offsets = range(1, min(51, model.config.reach(2)))
    expected = (dense.W_E @ dense.qk(2, 1, offsets) @ moved.T).trace() * model.head("2.1").scale
    for side in "QK":
        scales = dense.own_scale(side, dense.W_E[sample_tokens(model, 256, 0)], 2, 1)
        expected /= torch.as_tensor(scales).double().mean()
    assert_close(qk_traces(model, previous)[2, 1], expected)


def circuit_with_keys_times(factor):
    model = samples.induction_circuit(50, 40)
    model.weights.stored.attention[1].W_K.mul_(factor)
    return model


def test_the_phase_change_and_the_pca_of_a_circuit_that_is_turned_up():
    models = [circuit_with_keys_times(factor) for factor in (0, 0.01, 0.05, 0.5, 1)]
    history = qkov.measure_training(models, torch.cat([WINDOWS[:, :20]] * 2, dim=1))
    assert history.phase_change == (1, 3)
    assert history.in_context[-1].score < history.in_context[0].score - 2
    losses = torch.stack([each.losses.flatten() for each in history.in_context]).double()
    variances = torch.linalg.eigvalsh(losses.T.cov()).flip(0)
    assert_close(history.pca.T.cov(), variances[:2].diag(), 1e-6)
    assert qkov.measure_training(models[:2], WINDOWS).phase_change is None
    for what in ("in_context", "pca", "loss_by_position"):
        assert history.plot(what).data


def test_hub_revisions_are_loaded_one_by_one(monkeypatch):
    asked = []

    def load(source, revision, device):
        asked.append((source, revision))
        return samples.family_model("neox", seed=len(asked))

    monkeypatch.setattr("qkov.training.history.load", load)
    history = qkov.measure_training("owner/name", WINDOWS, revisions=["step8", "step1000"])
    assert asked == [("owner/name", "step8"), ("owner/name", "step1000")]
    assert history.steps == [8, 1000]


def test_a_real_revision(gpt2):
    text = "One fish, two fish, red fish, blue fish. " * 100
    frame = qkov.measure_training(gpt2.name, text, revisions=["main"]).to_frame()
    assert frame.loc[0, "prefix_matching"] > 0.9


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda m: qkov.measure_training([m]), "Give a text"),
        (lambda m: qkov.measure_training([m], "the cat"), "two full windows of 40"),
        (lambda m: qkov.measure_training([], WINDOWS), "no checkpoints"),
        (lambda m: qkov.measure_training([m, samples.attention_only()], WINDOWS), "other layers"),
    ],
)
def test_bad_requests(tiny, act, message):
    with pytest.raises(qkov.InputError, match=message):
        act(tiny)
