"""Every analysis, as a function of a model and a text."""

import qkov

WITHOUT_A_HEAD = {
    "bigrams": lambda m, t: qkov.bigrams(m, t),
    "copying": lambda m, t: qkov.copying_scores(m),
    "self-copying": lambda m, t: qkov.self_copying(m),
    "composition": lambda m, t: qkov.composition_scores(m, "K"),
    "virtual weights": lambda m, t: qkov.virtual_weights(m, "embed", "unembed"),
    "suppression": lambda m, t: qkov.copy_suppression(m),
    "relation": lambda m, t: qkov.relation_scores(m, [(1, 2)]),
    "offsets": lambda m, t: qkov.offset_preferences(m),
    "induction scores": lambda m, t: qkov.induction_scores(m),
    "overlaps": lambda m, t: qkov.subspace_overlaps(m),
    "embeddings": lambda m, t: qkov.embedding_spectra(m),
    "erasers": lambda m, t: qkov.erasers(m),
    "probes": lambda m, t: qkov.probe_heads(m, t),
    "logit": lambda m, t: qkov.expand_logit(m, t),
    "terms": lambda m, t: qkov.term_importance(m, t),
    "virtual heads": lambda m, t: qkov.rank_virtual_heads(m, t),
    "ablation": lambda m, t: qkov.ablate_heads(m, t, method="mean"),
    "patching": lambda m, t: qkov.patch_heads(m, t, t, 3, 4),
}
WITH_A_HEAD = {
    "circuit": lambda m, t: qkov.circuit_rows(m, "0.0", "OV", t),
    "skip-trigrams": lambda m, t: qkov.skip_trigrams(m, "0.0", t),
    "spectrum": lambda m, t: qkov.copying_scores(m).spectrum("0.0"),
    "induction": lambda m, t: qkov.induction_test(m, "0.0"),
    "svd": lambda m, t: qkov.singular_directions(m, "1.0", k=99),
    "directions": lambda m, t: qkov.composition_by_direction(m, "0.0"),
    "score": lambda m, t: qkov.expand_score(m, t, "1.0"),
    "patterns": lambda m, t: qkov.attention_patterns(m, t, "1.0"),
    "joint ablation": lambda m, t: qkov.ablate(m, t, "0.0"),
    "cut": lambda m, t: qkov.cut_edges(m, ("0.0", "1.0", "K"), t),
}
ALL = WITHOUT_A_HEAD | WITH_A_HEAD
