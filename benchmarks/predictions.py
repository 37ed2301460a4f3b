"""How well the weights alone predict what heads do.

python benchmarks/predictions.py MODEL...
"""

import sys
from pydoc_data.topics import topics

import torch

import qkov
from qkov.linalg.scores import centre
from qkov.model.folding import normalised
from qkov.model.steps import read_heads


def induction_heads_found(predicted, measured):
    """Of the n heads above 0.6, how many are in the top n, leaving out those from 0.3 to 0.6."""
    is_true, is_clear = measured > 0.6, (measured > 0.6) | (measured < 0.3)
    top = predicted[is_clear].topk(int(is_true.sum())).indices
    return f"{int(is_true[is_clear][top].sum())} of {len(top)}"


def value_cosine(model, embedding):
    """Between a head's value for a token alone and its real value in prose, after layer 0."""
    ids = torch.tensor(model.vocabulary.encode([topics["objects"]])[0][:511])
    real = model.run([model.vocabulary.resting_id, *ids.tolist()], keep="v")["v"][1:, 0, :, 1:]
    x = normalised(model.token_vectors(embedding, 1)(ids), model.config)
    alone = torch.stack([read_heads(x, model.attention(i).W_V) for i in model.layers[1:]])
    return float(torch.cosine_similarity(centre(real, 2), centre(alone, 2), dim=3).mean())


if __name__ == "__main__":
    print("| Model | Induction heads found | Previous token, r | Raw | Effective |")
    print("|---|---|---|---|---|")
    for name in sys.argv[1:]:
        model = qkov.load(name)
        probes, found = qkov.probe_heads(model), qkov.induction_scores(model)
        previous = torch.stack([found.previous_token, probes.previous_token]).flatten(1)
        cells = [
            name,
            induction_heads_found(found.values, probes.prefix_matching),
            f"{previous.corrcoef()[0, 1]:.2f}",
            *(f"{value_cosine(model, embedding):.2f}" for embedding in ("raw", "effective")),
        ]
        print("|", " | ".join(cells), "|", flush=True)
