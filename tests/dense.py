"""The oracle: a model's maths written out with loops and dense float64 matrices.

It shares no code with qkov. It reads the unfolded weights, which the tests of loading check against
`transformers`.
"""

from itertools import combinations, product
from types import SimpleNamespace

import torch
from torch.nn import functional

ACTIVATIONS = {
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
}


def plus(x, bias):
    return x if bias is None else x + bias


def positivity(matrix):
    eigenvalues = torch.linalg.eigvals(matrix)
    return eigenvalues.sum().real / eigenvalues.abs().sum()


def assert_close(actual, expected, atol=1e-9):
    actual, expected = (torch.as_tensor(x, dtype=torch.float64) for x in (actual, expected))
    torch.testing.assert_close(actual, expected, atol=atol, rtol=0)


class Dense:
    def __init__(self, model):
        self.config, self.weights = model.config, model.weights.stored
        d, n = self.config.d_model, self.config.d_vocab
        self.C = torch.eye(d, dtype=torch.float64) - (self.config.norm == "layer") / d
        self.W_E = self.weights.embedding.W_E @ self.C
        unembedding = self.weights.unembedding
        self.W_U = (
            self.fold(unembedding) @ unembedding.W_U @ (torch.eye(n, dtype=torch.float64) - 1 / n)
        )
        self.heads = list(product(range(self.config.n_layers), range(self.config.n_heads)))

    def fold(self, part):
        return self.C if part.norm_gain is None else self.C @ part.norm_gain.diag()

    def sigma(self, x):
        if self.config.norm == "none":
            return torch.ones(len(x), 1, dtype=torch.float64)
        return ((x @ self.C).square().mean(1, keepdim=True) + self.config.norm_eps).sqrt()

    def norm(self, x, part, sigma=None):
        return plus(
            x @ self.fold(part) / (self.sigma(x) if sigma is None else sigma), part.norm_bias
        )

    def raw(self, name, layer, head):
        stack = getattr(self.weights.attention[layer], name)
        return None if stack is None else stack[head * len(stack) // self.config.n_heads]

    def read(self, side, layer, head):
        return self.fold(self.weights.attention[layer]) @ self.raw(f"W_{side}", layer, head)

    def rotation(self, position):
        R, frequencies = torch.eye(self.config.d_head).double(), self.config.rotary_frequencies
        for i, frequency in enumerate(frequencies):
            angle, j = torch.tensor(position * frequency, dtype=torch.float64), i + len(frequencies)
            R[i, i], R[i, j], R[j, i], R[j, j] = angle.cos(), angle.sin(), -angle.sin(), angle.cos()
        return R

    def smeared(self, keys, layer, head):
        if (alpha := self.raw("smear", layer, head)) is None:
            return keys
        own = alpha.sigmoid()
        return torch.cat([keys[:1], own * keys[1:] + (1 - own) * keys[:-1]])

    def qk(self, layer, head, offset=0):
        return self.read("Q", layer, head) @ self.rotation(offset) @ self.read("K", layer, head).T

    def ov(self, layer, head):
        return self.read("V", layer, head) @ self.raw("W_O", layer, head) @ self.C

    def run(self, ids, results=None, patterns=None, outputs=None, cuts=()):
        """`results` and `patterns` replace those of heads, and `outputs` those of layers."""
        config, n = self.config, len(ids)
        run = SimpleNamespace(ids=ids, z={}, out={}, v={}, scores={}, pattern={}, attn_out={})
        run.sigma, run.mlp_out, run.mlp_pre = {}, {}, {}
        x = self.weights.embedding.W_E[ids]
        if config.positions == "learned":
            x = x + self.weights.embedding.W_pos[:n]
        for layer, part in enumerate(self.weights.attention):
            run.sigma[layer] = self.sigma(x)
            for head in range(config.n_heads):
                self._head(run, x, (layer, head), results or {}, patterns or {}, cuts)
            total = sum(run.out[layer, head] for head in range(config.n_heads))
            run.attn_out[layer] = plus(total, part.b_O)
            after = x + (run.attn_out if outputs is None else outputs)[layer]
            x = after + (
                self._mlp(run, x if config.parallel else after, layer) if config.d_mlp else 0
            )
        unembedding = self.weights.unembedding
        run.final_sigma = self.sigma(x)
        run.logits = plus(self.norm(x, unembedding) @ unembedding.W_U, unembedding.b_U)
        run.losses = functional.cross_entropy(run.logits[:-1], ids[1:], reduction="none")
        return run

    def _head(self, run, x, at, results, patterns, cuts):
        def project(side):
            seen = x - sum(run.out[w] for w, reader, kind in cuts if (reader, kind) == (at, side))
            seen = self.norm(seen, self.weights.attention[at[0]], run.sigma[at[0]])
            if self.config.positions == "shortformer" and side != "V":
                seen = seen + self.weights.embedding.W_pos[: len(x)]
            rows = plus(seen @ self.raw(f"W_{side}", *at), self.raw(f"b_{side}", *at))
            if side == "K":
                rows = self.smeared(rows, *at)
            turned = [row @ self.rotation(i * (side != "V")) for i, row in enumerate(rows)]
            return torch.stack(turned)

        run.scores[at] = project("Q") @ project("K").T * self.config.score_scales[at[0]]
        mask = torch.full_like(run.scores[at], -torch.inf).triu(1)
        run.pattern[at] = patterns.get(at, (run.scores[at] + mask).softmax(1))
        run.v[at] = project("V")
        run.z[at] = results.get(at, run.pattern[at] @ run.v[at]).expand_as(run.v[at])
        run.out[at] = run.z[at] @ self.raw("W_O", *at)

    def _mlp(self, run, x, layer):
        part, activation = self.weights.mlps[layer], ACTIVATIONS[self.config.activation]
        x = self.norm(x, part)
        hidden = plus(x @ part.W_in, part.b_in)
        is_gated = part.W_gate is not None
        run.mlp_pre[layer] = plus(x @ part.W_gate, part.b_gate) if is_gated else hidden
        hidden = activation(run.mlp_pre[layer]) * (hidden if is_gated else 1)
        run.mlp_out[layer] = plus(hidden @ part.W_out, part.b_out)
        return run.mlp_out[layer]

    def sources(self, run, layer):
        """What is in the stream entering a layer, apart from heads' outputs."""
        token = self.weights.embedding.W_E[run.ids]
        sources = {"token": token, "bias": torch.zeros_like(token)}
        if self.config.positions == "learned":
            sources["position"] = self.weights.embedding.W_pos[: len(token)]
        for part in self.weights.attention[:layer]:
            sources["bias"] = plus(sources["bias"], part.b_O)
        return sources | {f"mlp.{i}": out for i, out in run.mlp_out.items() if i < layer}

    def constant(self, side, layer, head):
        part = self.weights.attention[layer]
        zero = self.norm(torch.zeros(1, self.config.d_model).double(), part)
        return plus(zero @ self.raw(f"W_{side}", layer, head), self.raw(f"b_{side}", layer, head))

    def paths(self, run, target):
        """Each path through heads to the last centred logit, by the position of its source."""
        n_layers, paths = self.config.n_layers, {}
        for order in range(1, n_layers + 1):
            for layers in combinations(range(n_layers), order):
                for indices in product(range(self.config.n_heads), repeat=order):
                    first, *later = heads = tuple(zip(layers, indices, strict=True))
                    for name, x in self.sources(run, layers[0]).items():
                        v = x / run.sigma[first[0]] @ self.read("V", *first)
                        v = v + self.constant("V", *first) * (name == "bias")
                        # [source position, present position, d_model]
                        y = (
                            run.pattern[first].T[:, :, None]
                            * (v @ self.raw("W_O", *first))[:, None]
                        )
                        for at in later:
                            y = run.pattern[at] @ (y / run.sigma[at[0]]) @ self.ov(*at)
                        paths[name, heads] = y[:, -1] @ self.W_U[:, target] / run.final_sigma[-1]
        return paths
