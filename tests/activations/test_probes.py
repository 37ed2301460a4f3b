import pytest
import samples
import torch
from dense import Dense, assert_close

import qkov


@pytest.mark.parametrize("kind", samples.KINDS)
def test_probes_match_plain_loops(kind):
    model = samples.model_of(kind)
    dense, probes = Dense(model), qkov.probe_heads(model, period=4, n_repeats=3, n_samples=2)
    runs = [dense.run(ids) for ids in probes.repeats.ids]
    for at in dense.heads:
        prefix = duplicate = previous = attended = boosted = 0
        for run in runs:
            A, ids = run.pattern[at], run.ids
            boosts = (run.out[at] @ dense.W_U).relu()
            for i in range(1, 13):
                copies = [j for j in range(1, i) if ids[j] == ids[i]]
                prefix += sum(A[i, j + 1] for j in copies) / 16
                duplicate += sum(A[i, j] for j in copies) / 16
                previous += A[i, i - 1] * (i >= 2) / 22
                attended += sum(A[i, j] * boosts[i, ids[j]] for j in range(1, i + 1))
                boosted += boosts[i, ids[1:5]].sum()
        assert_close(probes.prefix_matching[at], prefix)
        assert_close(probes.duplicate_token[at], duplicate)
        assert_close(probes.previous_token[at], previous)
        assert_close(probes.copying[at], 2 * attended / boosted - 1)


def test_a_hand_built_circuit():
    probes = qkov.probe_heads(samples.induction_circuit())
    assert probes.repeats.ids.shape == (10, 101)
    assert_close([probes.previous_token[0, 0], probes.prefix_matching[1, 0]], [1, 1], 1e-5)
    assert probes.copying[1, 0] > 0.5  # perfect on three passes of the four
    assert probes.copying[:, 1].tolist() == [0, 0]


def test_previous_token_on_text_ignores_padding():
    model, rows = samples.attention_only(), [samples.ids(9), samples.ids(4, seed=1)]
    entries = [Dense(model).run(row).pattern[1, 0].diagonal(-1)[1:] for row in rows]
    assert_close(qkov.probe_heads(model, text=rows).previous_token[1, 0], torch.cat(entries).mean())


@pytest.mark.parametrize(("n_tokens", "n_ctx"), [(3, 101), (40, 5), (8, 12), (40, 30)])
def test_small_vocabularies_and_contexts(n_tokens, n_ctx):
    probes = qkov.probe_heads(samples.induction_circuit(n_tokens, n_ctx))
    assert_close(probes.prefix_matching[1, 0], 1, 1e-5)


def test_the_seed_alone_decides_the_sample(tiny):
    first, again, other = (qkov.repeated_tokens(tiny, seed=seed).ids for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert tiny.vocabulary.ordinary[first[:, 1:]].all()


def test_repeats_that_cannot_fit(tiny):
    with pytest.raises(qkov.InputError, match="context of 61"):
        qkov.probe_heads(tiny, period=30)


def test_gpt2_s_known_heads(gpt2):
    frame = qkov.probe_heads(gpt2).to_frame().set_index("head")
    assert set(frame["prefix_matching"].nlargest(5).index) == {"5.1", "5.5", "6.9", "7.2", "7.10"}
    assert frame["previous_token"].idxmax() == "4.11"
    assert set(frame["duplicate_token"].nlargest(2).index) == {"0.5", "3.0"}
