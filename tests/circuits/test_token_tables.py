"""Frequencies, bigrams, skip-trigrams and their bugs."""

from collections import Counter

import pytest
import samples
import torch
from dense import Dense, assert_close

import qkov


@pytest.mark.parametrize("kind", samples.KINDS)
def test_skip_trigrams_follow_the_paper_s_recipe(kind):
    model = samples.model_of(kind)
    dense, p = (
        Dense(model),
        torch.rand(50, generator=torch.Generator().manual_seed(0)).double() ** 4,
    )
    stream = dense.tokens(1)
    x = stream / dense.sigma(stream)
    queries, keys = (x / dense.own_scale(side, stream, 1, 1) for side in "QK")
    qk = model.head("1.1").scale * queries @ dense.qk(1, 1, range(1, 51)) @ keys.T
    qk, ov = (qk - qk[:, :1]).T, x @ dense.ov(1, 1) @ dense.W_U
    scores = qk.amax(1).clamp(min=0) * ov.amax(1).clamp(min=0) * p**0.1
    sources = scores.topk(6).indices
    destinations = (qk * p**0.1)[sources].topk(4).indices

    given = qkov.Frequencies(p, "given")
    table = qkov.skip_trigrams(model, "1.1", n_sources=6, k=4, corpus=given)
    assert torch.equal(table.source_ids, sources)
    assert torch.equal(table.destination_ids, destinations)
    assert torch.equal(table.out_ids, ov[sources].topk(4).indices)
    assert_close(table.scores, scores[sources])
    assert_close(table.qk, qk[sources].gather(1, destinations))
    assert_close(table.ov, ov[sources].topk(4).values)
    chosen = qkov.skip_trigrams(model, "1.1", sources[[3, 0]], k=4, corpus=given)
    assert_close(chosen.qk, table.qk[[3, 0]])


def test_ruling_sources_out_by_a_bound_changes_nothing(gpt2, monkeypatch):
    def sources(is_screened):
        monkeypatch.setattr("qkov.linalg.topk.is_fast_at_bfloat16", lambda device: is_screened)
        return qkov.skip_trigrams(gpt2, "0.3", vocab_limit=3000).source_ids

    assert torch.equal(sources(True), sources(False))


def test_a_limited_vocabulary_is_kept_to_and_stated(tiny):
    table = qkov.skip_trigrams(tiny, "0.0", corpus=" cat cat cat dog dog mat", vocab_limit=2)
    assert set(table.to_frame()[["source", "destination", "out"]].to_numpy().flat) == {
        " cat",
        " dog",
    }
    assert "limited to the 2 most common of the 3 tokens" in table.vocabulary_note


def test_corpus_frequencies_are_counts(tiny):
    p = qkov.token_frequencies(tiny, [" cat cat", " cat dog<|end|>"]).probabilities
    assert_close(p[tiny.tokenize(" cat dog")[0]], [0, 0.75, 0.25])
    with pytest.raises(qkov.InputError, match="empty"):
        qkov.token_frequencies(tiny, [""])


def test_no_table_shows_the_padding_of_the_vocabulary(tiny):
    everything = qkov.token_frequencies(tiny, keep_all=True)
    n_named = tiny.config.d_vocab - 10
    tables = [
        qkov.bigrams(tiny, " cat", k=999, corpus=everything).ids,
        qkov.circuit_rows(tiny, "0.0", "QK", " cat", k=999).ids,
        qkov.skip_trigrams(tiny, "0.0", k=999, corpus=everything).out_ids,
    ]
    assert [sorted(ids[0].tolist()) for ids in tables] == [list(range(n_named))] * 3


def test_bigrams_are_the_logits_of_a_zero_layer_model():
    model = samples.attention_only(n_layers=0)
    logits = Dense(model).run(torch.tensor([7, 9])).logits
    expected = (logits - logits.mean(1, keepdim=True))[:, 1:].topk(3)
    table = qkov.bigrams(model, [7, 9], k=3)
    assert_close(table.values, expected.values)
    assert torch.equal(table.ids, expected.indices + 1)
    assert "zero-layer" not in repr(table)


def test_circuit_rows_are_rows_of_the_full_circuits():
    model = samples.family_model("neox")
    dense = Dense(model)
    ov = qkov.circuit_rows(model, "1.0", "OV", [4], k=3, largest=False)
    qk = qkov.circuit_rows(model, "1.0", "QK", [4], k=3, offset=6, embedding="raw")
    assert_close(ov.values[0], (dense.tokens(1) @ dense.ov(1, 0) @ dense.W_U)[4].sort().values[:3])
    assert_close(qk.values[0], (dense.W_E @ dense.qk(1, 0, 6) @ dense.W_E.T)[4].topk(3).values)
    assert (ov.offset, qk.offset) == (None, 6)


def test_gpt2_s_direct_path_returns_its_input_and_says_so(gpt2):
    table = qkov.bigrams(gpt2, " Barack", k=2)
    assert table.to_frame()[["next", "same"]].to_numpy().tolist() == [
        [" Barack", True],
        [" Obama", False],
    ]
    assert "ties its embedding" in repr(table)


def test_default_frequencies_leave_out_what_gpt2_never_saw(gpt2):
    p = qkov.token_frequencies(gpt2).probabilities
    for token in ["rawdownload", " externalToEVA", " RandomRedditor", " tremend", "\x00"]:
        assert p[gpt2.vocabulary.single_id(token)] == 0
    the, perfect, ralph = (p[gpt2.vocabulary.single_id(t)] for t in [" the", " perfect", " Ralph"])
    assert the > perfect > ralph > 0
    assert p.count_nonzero() > 45_000


def keep_in_bay():
    words = ["<s>", "keep", "in", "at", "mind", "bay", "it"]
    W_Q, W_K, W_V, W_O = torch.zeros(4, 1, 1, 7, 1)
    W_Q[..., [2, 3], 0] = W_K[..., 1, 0] = W_V[..., 1, 0] = W_O[..., [4, 5], 0] = 1
    return qkov.Model.from_weights(
        torch.eye(7), torch.eye(7), W_Q=W_Q, W_K=W_K, W_V=W_V, W_O=W_O.mT, words=words
    )


def test_the_paper_s_bug_is_found():
    corpus = ["keep it in mind", "keep it at bay", "keep at bay", "it in bay"]
    bugs = qkov.skip_trigram_bugs(keep_in_bay(), "0.0", iter(corpus)).to_frame()
    assert sorted(bugs.drop(columns="strength").to_numpy().tolist()) == [
        ["keep", "at", "mind", 2, "in", 1],
        ["keep", "in", "bay", 1, "at", 2],
    ]


def test_bug_counts_match_a_plain_loop(monkeypatch):
    monkeypatch.setattr("qkov.circuits.trigram_bugs._BLOCK", 16)
    words = [f"w{i}" for i in range(50)]
    model = qkov.Model.from_weights(**samples.random_weights(), words=words)
    text = [words[i % 9 + 1] for i in samples.ids(300).tolist()]
    triples = Counter(
        (source, text[i], text[i + 1])
        for i in range(len(text) - 1)
        for source in set(text[max(0, i - 3) : i])
    )
    bugs = qkov.skip_trigram_bugs(model, "0.0", " ".join(text), window=3, k=4)
    assert len(bugs.rows) > 5
    for source, destination, out, _, seen, right_after, right_count in bugs.rows:
        assert triples[source, destination, out] == 0
        assert seen == sum(triples[source, destination, word] for word in words) > 0
        assert right_count == triples[source, right_after, out]
