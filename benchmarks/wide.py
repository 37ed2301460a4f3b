"""Time every public function on four models, beside the floor that its matrix products set.

    python benchmarks/wide.py [functions] [commands] [corpus] [--models ...] [--only ROWS]

The floor is the products' arithmetic at this machine's best measured rate for their precision.
"""

import argparse
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import models
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import qkov
from qkov.linalg.products import linear

ON_WEIGHTS = {
    "load": lambda m: qkov.load(m.name),
    "copying_scores": qkov.copying_scores,
    "composition_scores": lambda m: qkov.composition_scores(m, "K"),
    "composition_by_direction": lambda m: qkov.composition_by_direction(m, "0.1"),
    "subspace_overlaps": qkov.subspace_overlaps,
    "embedding_spectra": qkov.embedding_spectra,
    "erasers": qkov.erasers,
    "offset_preferences": qkov.offset_preferences,
    "qk_by_frequency": lambda m: qkov.qk_by_frequency(m, "1.1"),
    "induction_scores": qkov.induction_scores,
    "induction_test": lambda m: qkov.induction_test(m, "0.1"),
    "self_copying": qkov.self_copying,
    "copy_suppression": qkov.copy_suppression,
    "relation_scores": lambda m: qkov.relation_scores(m, [(i, i + 1) for i in range(300, 320)]),
    "token_frequencies": qkov.token_frequencies,
    "bigrams": qkov.bigrams,
    "circuit_rows": lambda m: qkov.circuit_rows(m, "1.1", "OV"),
    "singular_directions": lambda m: qkov.singular_directions(m, "1.1"),
    "skip_trigrams": lambda m: qkov.skip_trigrams(m, "1.1"),
    "full_ov().topk": lambda m: m.head("1.1").full_ov().topk(10),
    "virtual_head": lambda m: qkov.virtual_head(m, "0.1", "1.1").full_ov(),
    "virtual_weights": lambda m: qkov.virtual_weights(m, "embed", "1.1.k"),
    "probe_heads": qkov.probe_heads,
    "explore": lambda m: qkov.explore(m).view(),
}
ON_TOKENS = {
    "model": lambda m, ids: m(ids),
    "run": lambda m, ids: m.run(ids, keep="pattern").loss,
    "attention_patterns": qkov.attention_patterns,
    "expand_logit": qkov.expand_logit,
    "expand_neuron": lambda m, ids: qkov.expand_neuron(m, ids, -1, 7),
    "expand_score": lambda m, ids: qkov.expand_score(m, ids, m.heads[-1]),
    "rank_virtual_heads": qkov.rank_virtual_heads,
    "cut_edges": lambda m, ids: qkov.cut_edges(m, ("0.1", "1.1", "K"), ids),
    "ablate": lambda m, ids: qkov.ablate(m, ids, "1.1"),
    "term_importance": qkov.term_importance,
    "ablate_heads": qkov.ablate_heads,
    "patch_heads": lambda m, ids: qkov.patch_heads(
        m, ids, ids.index_fill(0, torch.tensor(-8), 9), 3, 4
    ),
}
LONG_SECONDS = 8
MINUTES_LONG = {"term_importance", "ablate_heads"}  # at 1,024 tokens in the two deep models
TEXT = "'When John and Mary went to the store, John gave a drink to'"
COMMANDS = [
    *[
        "heads",
        "copying",
        "suppression",
        "composition",
        "induction",
        "offsets",
        "overlaps",
        "embeddings",
        "erasers",
    ],
    *("bigrams", "circuit 1.1", "skip-trigrams 1.1", "svd 1.1", "relation a b c d"),
    *("frequencies 1.1", "virtual-weights 0.1 1.1.k", "cut 0.1 1.1", "bugs 1.1 --corpus FILE"),
    *(f"{name} {TEXT}" for name in ("explain", "attention", "terms", "virtual-heads", "ablate")),
    *(f"neuron {TEXT} 1 7", f"score {TEXT} 1.1", "patch --clean a --corrupted b --answer c"),
    *("verify", "report -o FILE.html"),
]
ON_CORPUS = {
    "token_frequencies": "qkov.token_frequencies(pythia, corpus)",
    "skip_trigram_bugs": "qkov.skip_trigram_bugs(toy, '0.1', corpus)",
    "in_context_learning": "qkov.in_context_learning(toy, corpus)",
    "train, 100 steps": "qkov.train(corpus, output=corpus.with_suffix('.run'), steps=100)",
}


class Arithmetic(TorchDispatchMode):
    """Counts the operations in matrix products, by precision."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), function.__name__.partition(".")[0]
        if name in ("mm", "bmm", "addmm", "baddbmm", "_linear_pointwise"):
            left = args["add" in name]
            self.counts[left.dtype] += 2 * result.numel() * left.shape[-1]
        elif "scaled_dot_product" in name:  # two products, each half masked
            self.counts[args[0].dtype] += 2 * args[0].numel() * args[1].shape[-2]
        return result


def seconds(job):
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def product_rates():
    rates = {}
    for dtype in (torch.float32, torch.bfloat16, torch.float64):
        x = torch.randn(2048, 2048).to(dtype)
        rates[dtype] = 2 * len(x) ** 3 / min(seconds(lambda x=x: linear(x, x.T)) for _ in range(8))
    return rates


def timed(job, source, rates):
    """On a model that was just loaded, as a user would first meet it."""
    try:
        model = qkov.load(source)
        with Arithmetic() as arithmetic:
            taken = seconds(lambda: job(model))
    except qkov.InputError:  # no MLPs, or no rotary positions
        return ""
    except qkov.TooLargeError:
        return "refused"
    if taken < LONG_SECONDS:  # the counting shows, so run it again without
        model = qkov.load(source)
        taken = seconds(lambda: job(model))
    floor = sum(count / rates[dtype] for dtype, count in arithmetic.counts.items())
    return f"{taken:.2f} ({floor:.2f})"


def print_table(title, sources, rows):
    print(f"\n| {title} | {' | '.join(sources)} |\n|{'---|' * (len(sources) + 1)}")
    for name, cells in rows:
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


def functions(sources, only):
    rates = product_rates()
    print("GFLOP/s:", {str(dtype): round(rate / 1e9) for dtype, rate in rates.items()})
    jobs = dict(ON_WEIGHTS)
    for name, job in ON_TOKENS.items():
        for n in (16, 1024):
            ids = torch.randint(300, 1000, (n,), generator=torch.Generator().manual_seed(0))
            jobs[f"{name}, {n}"] = lambda m, job=job, ids=ids: job(m, ids[: m.config.n_ctx])

    def cell(name, model):
        is_long = name.removesuffix(", 1024") in MINUTES_LONG and name.endswith("1024")
        return (
            ""
            if is_long and model in ("smollm2", "medium")
            else timed(jobs[name], sources[model], rates)
        )

    rows = ((name, [cell(name, m) for m in sources]) for name in jobs if re.search(only, name))
    print_table("Function", sources, rows)


def commands(sources, only, folder):
    def cell(line, source):
        name, *rest = shlex.split(line.replace("FILE", str(models.corpus(folder, 1))))
        command, start = [sys.executable, "-m", "qkov", name, source, *rest], time.perf_counter()
        is_done = subprocess.run(command, capture_output=True, check=False).returncode == 0
        return f"{time.perf_counter() - start:.1f}" * is_done

    lines = [line for line in COMMANDS if re.search(only, line)]
    rows = ((line.split()[0], [cell(line, s) for s in sources.values()]) for line in lines)
    print_table("Command", sources, rows)


def corpora(only, folder):
    def cell(call, megabytes):
        script = (
            "import pathlib, re, sys, time, qkov\n"
            "(toy, pythia), corpus = map(qkov.load, sys.argv[1:3]), pathlib.Path(sys.argv[3])\n"
            f"start = time.time(); {call}\n"
            "peak = re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1]\n"
            "print(f'{time.time() - start:.1f} s, {int(peak) / 1e6:.1f} GB', end='')"
        )
        given = [models.source(name, folder) for name in ("toy", "pythia")]
        command = [sys.executable, "-c", script, *given, models.corpus(folder, megabytes)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    calls = {name: call for name, call in ON_CORPUS.items() if re.search(only, name)}
    rows = ((name, [cell(call, size) for size in (1, 100)]) for name, call in calls.items())
    print_table("On a corpus", ["1 MB", "100 MB"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["functions", "commands", "corpus"])
    parser.add_argument("--models", nargs="+", default=models.NAMES, choices=models.NAMES)
    parser.add_argument("--only", default="", help="a regular expression for the rows")
    parser.add_argument(
        "--keep", type=Path, help="a folder in which to keep the models and corpora"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
        folder = arguments.keep or Path(temporary)
        sources = {name: models.source(name, folder) for name in arguments.models}
        if "functions" in arguments.tables:
            functions(sources, arguments.only)
        if "commands" in arguments.tables:
            commands(sources, arguments.only, folder)
        if "corpus" in arguments.tables:
            corpora(arguments.only, folder)
