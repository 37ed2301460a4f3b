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


def capped(x, cap):
    return x if cap is None else cap * torch.tanh(x / cap)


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
        self.embedding = self.weights.embedding.W_E * self.config.embedding_scale
        self.W_E = self.embedding @ self.C
        unembedding = self.weights.unembedding
        self.W_U = (
            self.fold(unembedding) @ unembedding.W_U @ (torch.eye(n, dtype=torch.float64) - 1 / n)
        )
        self.heads = list(product(range(self.config.n_layers), range(self.config.n_heads)))

    def fold(self, part):
        return self.C if part.norm_gain is None else self.C @ part.norm_gain.diag()

    def sigma(self, x, is_final=False):
        if self.config.norm == "none" or not (is_final or self.config.norm_before):
            return torch.ones(len(x), 1, dtype=torch.float64)
        return ((x @ self.C).square().mean(1, keepdim=True) + self.config.norm_eps).sqrt()

    def norm(self, x, part, sigma=None):
        return plus(
            x @ self.fold(part) / (self.sigma(x) if sigma is None else sigma), part.norm_bias
        )

    def rms(self, x):
        return (x.square().mean(1, keepdim=True) + self.config.norm_eps).sqrt()

    def after(self, total, part):
        """What a norm after a sublayer multiplies each coordinate of its output by."""
        return part.out_gain / self.rms(total) if self.config.norm_after else 1

    def effective(self):
        x = self.embedding
        return (
            x + self._mlp(SimpleNamespace(mlp_pre={}, mlp_out={}), x, 0) if self.config.d_mlp else x
        )

    def tokens(self, layer, embedding="auto"):
        is_raw = embedding == "raw" or (embedding == "auto" and layer == 0)
        return self.W_E if is_raw else self.effective() @ self.C

    def gain(self, side, layer, head):
        has_gain = side != "V" and self.config.qk_norm != "none"
        return self.raw(f"{side.lower()}_gain", layer, head) if has_gain else 1

    def own_scale(self, side, x, layer, head):
        """What a QK-norm divides by, given the stream."""
        if side == "V" or self.config.qk_norm == "none":
            return 1
        seen = self.norm(x, self.weights.attention[layer])
        heads = range(self.config.n_heads) if self.config.qk_norm == "layer" else [head]
        rows = [
            plus(seen @ self.raw(f"W_{side}", layer, h), self.raw(f"b_{side}", layer, h))
            for h in heads
        ]
        return self.rms(torch.cat(rows, dim=1))

    def write(self, layer, head):
        gain = self.weights.attention[layer].out_gain
        return self.raw("W_O", layer, head) * (1 if gain is None else gain) @ self.C

    def raw(self, name, layer, head):
        stack = getattr(self.weights.attention[layer], name)
        return None if stack is None else stack[head * len(stack) // self.config.n_heads]

    def read(self, side, layer, head):
        return (
            self.fold(self.weights.attention[layer])
            @ self.raw(f"W_{side}", layer, head)
            * self.gain(side, layer, head)
        )

    def relative(self, layer, offset, length=None):
        """R(offset), or the mean over those of a range of offsets that the layer sees."""
        offsets = (
            [offset] if isinstance(offset, int) else [i for i in offset if self.sees(layer, i)]
        )
        length = length or offsets[-1] + 1
        turns = [self.rotation(layer, i, length) @ self.rotation(layer, 0, length) for i in offsets]
        return sum(turns) / len(turns)

    def sees(self, layer, offset):
        return 0 <= offset < (self.config.scoring[layer].window or self.config.n_ctx)

    def rotation(self, layer, position, length):
        R, rotary = torch.eye(self.config.d_head).double(), self.config.scoring[layer].rotary
        is_long = length > (rotary.longest_short_text or length)
        frequencies = rotary.long_frequencies if is_long else rotary.frequencies
        for i, frequency in enumerate(frequencies):
            angle, j = torch.tensor(position * frequency, dtype=torch.float64), i + len(frequencies)
            cos, sin = rotary.amplitude * angle.cos(), rotary.amplitude * angle.sin()
            R[i, i], R[i, j], R[j, i], R[j, j] = cos, sin, -sin, cos
        return R

    def smeared(self, keys, layer, head):
        if (alpha := self.raw("smear", layer, head)) is None:
            return keys
        own = alpha.sigmoid()
        return torch.cat([keys[:1], own * keys[1:] + (1 - own) * keys[:-1]])

    def qk(self, layer, head, offset=0):
        return (
            self.read("Q", layer, head)
            @ self.relative(layer, offset)
            @ self.read("K", layer, head).T
        )

    def ov(self, layer, head):
        return self.read("V", layer, head) @ self.write(layer, head)

    def run(self, ids, results=None, patterns=None, outputs=None, cuts=()):
        """`results` and `patterns` replace those of heads, and `outputs` those of layers."""
        config, n = self.config, len(ids)
        run = SimpleNamespace(ids=ids, z={}, out={}, v={}, scores={}, pattern={}, attn_out={})
        run.sigma, run.mlp_out, run.mlp_pre, run.resid, run.out_sigma, run.b_O = (
            {} for _ in range(6)
        )
        x = self.embedding[ids]
        if config.positions == "learned":
            x = x + self.weights.embedding.W_pos[:n]
        for layer, part in enumerate(self.weights.attention):
            run.resid[layer], run.sigma[layer] = x, self.sigma(x)
            for head in range(config.n_heads):
                self._head(run, x, (layer, head), results or {}, patterns or {}, cuts)
            total = sum(run.out[layer, head] for head in range(config.n_heads))
            total = plus(total, part.b_O)
            run.out_sigma[layer] = self.rms(total) if config.norm_after else 1
            factor = self.after(total, part)
            run.attn_out[layer], run.b_O[layer] = total * factor, plus(0 * total, part.b_O) * factor
            for head in range(config.n_heads):
                run.out[layer, head] = run.out[layer, head] * factor
            after = x + (run.attn_out if outputs is None else outputs)[layer]
            x = after + (
                self._mlp(run, x if config.parallel else after, layer) if config.d_mlp else 0
            )
        unembedding = self.weights.unembedding
        run.final_sigma = self.sigma(x, is_final=True)
        seen = self.norm(x, unembedding, run.final_sigma)
        run.uncapped = plus(seen @ unembedding.W_U, unembedding.b_U)
        run.logits = capped(run.uncapped, config.logit_cap)
        run.losses = functional.cross_entropy(run.logits[:-1], ids[1:], reduction="none")
        return run

    def _head(self, run, x, at, results, patterns, cuts):
        def project(side):
            seen = x - sum(run.out[w] for w, reader, kind in cuts if (reader, kind) == (at, side))
            seen = self.norm(seen, self.weights.attention[at[0]], run.sigma[at[0]])
            if self.config.positions == "shortformer" and side != "V":
                seen = seen + self.weights.embedding.W_pos[: len(x)]
            rows = plus(seen @ self.raw(f"W_{side}", *at), self.raw(f"b_{side}", *at))
            if side == "V":
                return rows
            rows = rows * self.gain(side, *at) / self.own_scale(side, x, *at)
            if side == "K":
                rows = self.smeared(rows, *at)
            turned = [row @ self.rotation(at[0], i, len(x)) for i, row in enumerate(rows)]
            return torch.stack(turned)

        scoring, positions = self.config.scoring[at[0]], range(len(x))
        run.scores[at] = project("Q") @ project("K").T * scoring.scale
        mask = torch.tensor([[self.sees(at[0], i - j) for j in positions] for i in positions]).log()
        run.pattern[at] = patterns.get(at, (capped(run.scores[at], scoring.cap) + mask).softmax(1))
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
        out = plus(hidden @ part.W_out, part.b_out)
        run.mlp_out[layer] = out * self.after(out, part)
        return run.mlp_out[layer]

    def sources(self, run, layer):
        """What is in the stream entering a layer, apart from heads' outputs."""
        token = self.embedding[run.ids]
        sources = {"token": token, "bias": torch.zeros_like(token)}
        if self.config.positions == "learned":
            sources["position"] = self.weights.embedding.W_pos[: len(token)]
        for earlier in range(layer):
            sources["bias"] = sources["bias"] + run.b_O[earlier]
        return sources | {f"mlp.{i}": out for i, out in run.mlp_out.items() if i < layer}

    def constant(self, side, layer, head):
        part = self.weights.attention[layer]
        zero = self.norm(torch.zeros(1, self.config.d_model).double(), part)
        bias = plus(zero @ self.raw(f"W_{side}", layer, head), self.raw(f"b_{side}", layer, head))
        return bias * self.gain(side, layer, head)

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
                            * (v @ self.write(*first))[:, None]
                            / run.out_sigma[first[0]]
                        )
                        for at in later:
                            y = (
                                run.pattern[at]
                                @ (y / run.sigma[at[0]])
                                @ self.ov(*at)
                                / run.out_sigma[at[0]]
                            )
                        paths[name, heads] = y[:, -1] @ self.W_U[:, target] / run.final_sigma[-1]
        return paths
