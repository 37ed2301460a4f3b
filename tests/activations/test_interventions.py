"""Term importance, ablation, patching and edge cuts."""

import pytest
import samples
import torch
from dense import Dense, assert_close

import qkov
from qkov.activations.edges import KeyCutter

ROWS = [samples.ids(7), samples.ids(4, seed=1)]


@pytest.fixture(params=samples.KINDS)
def model(request):
    return samples.model_of(request.param)


def mean_loss(runs):
    return torch.cat([run.losses for run in runs]).mean()


def test_term_importance_matches_the_paper_s_algorithm(model):
    dense, terms = Dense(model), qkov.term_importance(model, ROWS)
    real = [dense.run(row) for row in ROWS]

    def rerun(earlier, layers):
        return [
            dense.run(
                run.ids,
                patterns=run.pattern,
                outputs={i: out * (i in layers) for i, out in before.attn_out.items()},
            )
            for run, before in zip(real, earlier, strict=True)
        ]

    orders = [rerun(real, [])]
    for _ in range(3):
        orders.append(rerun(orders[-1], [0, 1, 2]))
    losses = [mean_loss(runs) for runs in orders]
    assert_close(terms.losses, losses)
    assert_close([terms.losses[-1], terms.loss], [mean_loss(real)] * 2)
    assert_close(terms.layer_alone[1], losses[0] - mean_loss(rerun(orders[0], [1])))
    assert_close(terms.layer_last[1], mean_loss(rerun(orders[0], [0, 2])) - losses[1])
    for kind, loss in [("Q", terms.loss_without_q), ("K", terms.loss_without_k)]:
        cuts = [(w, r, kind) for w in dense.heads for r in dense.heads if w[0] < r[0]]
        assert_close(loss, mean_loss([dense.run(row, cuts=cuts) for row in ROWS]))


def test_orders_agree_with_path_expansion_without_norms():
    weights = {n: w for n, w in samples.random_weights(n_layers=3).items() if n != "b_O"}
    model, ids = qkov.Model.from_weights(**weights), torch.tensor([4, 9])
    logits = torch.stack([qkov.expand_logit(model, ids[:1], t).orders for t in range(50)], dim=1)
    assert_close(qkov.term_importance(model, ids).losses, -logits.cumsum(0).log_softmax(1)[:, 9])


def test_term_importance_reads_any_length(tiny, tmp_path):
    text = samples.PROSE * 60 + "end"
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    [ids] = tiny.vocabulary.encode([text])
    windows = [[0, *ids[i : i + 39]] for i in range(0, len(ids), 39)]
    for source in (text, iter([text, ""]), [tmp_path], qkov.Corpus(tmp_path)):
        terms = qkov.term_importance(tiny, source)
        assert terms.n_tokens == len(ids) > 1024
        assert_close(terms.losses[-1], tiny.run(windows).loss, 1e-5)


def test_gpt2_s_last_order_is_its_own_loss(gpt2):
    # The loss is that of TransformerLens's acceptance test.
    assert_close(qkov.term_importance(gpt2, "Hello world!").losses[-1], 5.33186, 1e-4)


@pytest.mark.parametrize("method", ["zero", "mean"])
@pytest.mark.parametrize("freeze", [False, True])
def test_ablation_matches_dense(model, method, freeze, monkeypatch):
    monkeypatch.setattr("qkov.activations.sweep.BATCH_TOKENS", 14)  # two heads at a time
    dense = Dense(model)
    real = [dense.run(row) for row in ROWS]

    def change(*heads):
        means = {at: torch.cat([run.z[at] for run in real]).mean(0) for at in heads}
        results = {at: mean * (method == "mean") for at, mean in means.items()}
        runs = [dense.run(run.ids, results, run.pattern if freeze else None) for run in real]
        return mean_loss(runs) - mean_loss(real)

    options = {"method": method, "freeze_patterns": freeze}
    sweep = qkov.ablate_heads(model, iter(ROWS), **options)
    assert_close(sweep.values.flatten(), [change(at) for at in dense.heads])
    assert_close(qkov.ablate(model, ROWS, ["0.1", "2.0"], **options).change, change((0, 1), (2, 0)))


@pytest.mark.parametrize("first", [0, 2, 3])
def test_patching_matches_dense(model, first):
    dense, corrupted = Dense(model), [row.clone() for row in ROWS]
    corrupted[0][5] = corrupted[1][first] = 0
    patching = qkov.patch_heads(model, ROWS, corrupted, answers=[3, 4], distractors=[5, 6])
    clean = [dense.run(row) for row in ROWS]

    def difference(runs):
        return sum(run.logits[-1, 3 + i] - run.logits[-1, 5 + i] for i, run in enumerate(runs)) / 2

    for at in dense.heads:
        runs = [dense.run(ids, {at: run.z[at]}) for ids, run in zip(corrupted, clean, strict=True)]
        assert_close(patching.values[at], difference(runs))
    assert_close(patching.clean, difference(clean))
    assert_close(patching.corrupted, difference(map(dense.run, corrupted)))


def test_patching_a_prompt_into_itself_gives_its_centred_logit():
    model = samples.attention_only()
    logits, patching = model(ROWS[0])[0, -1], qkov.patch_heads(model, ROWS[0], ROWS[0], 3)
    assert_close(patching.values, (logits[3] - logits.mean()).expand(2, 2))
    assert_close(patching.recovered, torch.zeros(2, 2))


@pytest.mark.parametrize("kind", "QKV")
def test_edge_cuts_match_dense(model, kind):
    edges = [((0, 1), (2, 1), kind), ((1, 0), (2, 1), kind), ((0, 0), (1, 1), "V")]
    expected = mean_loss([Dense(model).run(row, cuts=edges) for row in ROWS])
    assert_close(qkov.cut_edges(model, edges + edges[:1], ROWS).loss_after, expected)


def test_rerunning_one_layer_gives_the_same_prefix_matching(model):
    cuts = qkov.cut_edges(model, ("0.1", "2.0", "K"))
    quick = KeyCutter(model, cuts.seed)(model.head("0.1"), model.head("2.0"))
    before, after = cuts.prefix_matching["2.0"]
    assert_close([quick, before], [after, qkov.probe_heads(model).prefix_matching[2, 0]])
    assert abs(after - before) > 1e-6 or model.config.reach(2) < cuts.repeats.period


def test_only_the_k_edge_carries_an_induction_circuit():
    model = samples.induction_circuit()
    cut = qkov.cut_edges(model, ("0.0", "1.0", "K"))
    assert cut.prefix_matching["1.0"][1] < 0.04
    assert cut.loss_after > cut.loss + 2
    others = qkov.cut_edges(model, [("0.0", "1.0", "Q"), ("0.0", "1.0", "V"), ("0.1", "1.0", "K")])
    assert_close(others.prefix_matching["1.0"], [1, 1], 1e-5)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda m: qkov.patch_heads(m, "the cat", "the", " sat"), "3 tokens.*' cat'.*one 2"),
        (lambda m: qkov.patch_heads(m, ["a", "a"], "a", "a"), "2 clean prompts and 1"),
        (lambda m: qkov.patch_heads(m, "a", "a", ["a", "a"]), "2 answers for 1"),
        (lambda m: qkov.patch_heads(m, "a", "a", " cat sat"), "0:' cat' 1:' sat'"),
        (lambda m: qkov.ablate_heads(m, "a", method="noise"), "'noise'"),
        (lambda m: qkov.ablate_heads(m, [1]), "no token to predict"),
        (lambda m: qkov.ablate_heads(m, " cat" * 50), "context"),
        (lambda m: qkov.term_importance(m, [1]), "no token to predict"),
        (lambda m: qkov.cut_edges(m, ("1.0", "1.1", "K")), "must be later"),
        (lambda m: qkov.cut_edges(m, ("0.0", "1.1")), "An edge is written"),
    ],
)
def test_bad_requests(tiny, act, message):
    with pytest.raises(qkov.InputError, match=message):
        act(tiny)
