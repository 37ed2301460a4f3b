"""Each job through TransformerLens's documented calls, skipping what work they let us skip."""

import jobs
import torch
from transformer_lens.model_bridge import TransformerBridge

torch.set_grad_enabled(False)


def load(source):
    model = TransformerBridge.boot_transformers(source, device="cpu")
    # qkov counts a head's value bias as part of its output.
    model.enable_compatibility_mode(disable_warnings=True, fold_value_biases=False)
    return model


def first_logits(model, inputs):
    return model(inputs["sentence"]).log_softmax(-1)


def logits_16(model, inputs):
    return model(jobs.LONG[:, :16])[0, -1].log_softmax(-1)


def logits_1024(model, inputs):
    return model(jobs.LONG)[0, -1].log_softmax(-1)


def patterns_1024(model, inputs):
    _, cache = model.run_with_cache(
        jobs.LONG,
        return_type=None,
        stop_at_layer=model.cfg.n_layers,
        names_filter=lambda name: name.endswith("hook_pattern"),
    )
    return cache["pattern", 1][0, :, -1].clone()


def composition(model, inputs):
    return torch.stack([model.all_composition_scores(kind).scores for kind in "QKV"])


def copying(model, inputs):
    eigenvalues = (model.W_E @ model.OV @ model.W_U).eigenvalues
    return eigenvalues.sum(-1).real / eigenvalues.abs().sum(-1)


def top_10(model, inputs):
    return (model.W_E @ model.OV[5, 5] @ model.W_U).AB.topk(10).values


def probes(model, inputs):
    ids, period, n_layers = inputs["repeats"], 25, model.cfg.n_layers
    _, cache = model.run_with_cache(
        ids,
        return_type=None,
        stop_at_layer=n_layers,
        names_filter=lambda name: name.endswith(("hook_pattern", "hook_z")),
    )
    W_O, W_U = model.W_O, model.W_U[:, ids[:, 1 : period + 1]].transpose(0, 1)

    def scores(layer):
        pattern = cache["pattern", layer]
        words = pattern[:, :, 1:, 1:]

        def after_copies(shift):
            lags = [period * m - shift for m in (1, 2, 3)]
            total = sum(words.diagonal(-lag, 2, 3)[..., shift:].sum(-1) for lag in lags)
            return total.mean(0) / (3 * period)

        to_tokens = torch.einsum("hed,bdt->bhet", W_O[layer], W_U)
        boosts = (cache["z", layer].transpose(1, 2) @ to_tokens)[:, :, 1:].relu()
        attended = (words.unflatten(3, (-1, period)).sum(3) * boosts).sum((0, 2, 3))
        copying = 2 * attended / boosts.sum((0, 2, 3)) - 1
        previous = words.diagonal(-1, 2, 3).mean((0, 2))
        return torch.stack([after_copies(1), previous, after_copies(0), copying])

    return torch.stack([scores(layer) for layer in range(n_layers)], dim=1)


def patching(model, inputs):
    _, _, answers, distractors = jobs.patching_prompts()
    pairs = torch.tensor(
        [
            [model.to_single_token(t) for t in pair]
            for pair in zip(answers, distractors, strict=True)
        ]
    )
    _, cache = model.run_with_cache(inputs["clean"], names_filter=_is_z)

    def logit_difference(logits):
        return -logits[:, -1].gather(1, pairs).diff().mean()

    return _sweep(
        model,
        inputs["corrupted"],
        lambda layer, h: cache["z", layer][:, :, h],
        logit_difference,
    )


def ablation(model, inputs):
    def loss(logits):
        return torch.nn.functional.cross_entropy(
            logits[:, :-1].flatten(0, 1), jobs.ABLATED[:, 1:].flatten()
        )

    return _sweep(model, jobs.ABLATED, lambda layer, h: 0.0, loss) - loss(model(jobs.ABLATED))


def report(model, inputs):
    """TransformerLens has no report. This is the part of ours that it can do."""
    composition(model, inputs)
    copying(model, inputs)


def _is_z(name):
    return name.endswith("hook_z")


def _sweep(model, ids, replacement, measure):
    values = torch.zeros(model.cfg.n_layers, model.cfg.n_heads)
    for layer in range(model.cfg.n_layers):
        for head in range(model.cfg.n_heads):

            def swap(z, hook, layer=layer, head=head):
                z[:, :, head] = replacement(layer, head)
                return z

            hooks = [(f"blocks.{layer}.attn.hook_z", swap)]
            values[layer, head] = measure(model.run_with_hooks(ids, fwd_hooks=hooks))
    return values
