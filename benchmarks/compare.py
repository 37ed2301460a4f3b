"""Time qkov beside TransformerLens on one model, and check that their answers agree.

    pip install ".[bench]" && python benchmarks/compare.py [--model NAME] [JOB...]

Each side of each job has a process to itself, one at a time. Linux only, for its peak memory.
"""

import argparse
import importlib
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple


class Job(NamedTuple):
    title: str
    target: float  # times faster
    tolerance: float | None = None  # on the largest difference between the answers
    is_whole_process: bool = False


# Pythia's logits move by 0.01 with rounding alone, hence the wider tolerances.
JOBS = {
    "first_logits": Job("Process start to first logits", 3, 0.1, is_whole_process=True),
    "logits_16": Job("Logits of 16 tokens", 1, 0.1),
    "logits_1024": Job("Logits of 1,024 tokens", 1, 0.1),
    "patterns_1024": Job("Patterns of 1,024 tokens", 1, 1e-3),
    "composition": Job("Q-, K- and V-composition", 50, 1e-5),
    "copying": Job("Copying scores", 50, 1e-4),
    "top_10": Job("Top 10 of every row of a full OV circuit", 15, 1e-4),
    "probes": Job("Head probes", 2, 1e-3),
    "patching": Job("Patching each head, 8 prompts", 10, 1e-2),
    "ablation": Job("Ablating each head, 128 tokens", 2, 1e-3),
    "report": Job("Whole report, against load + composition + copying", 2, is_whole_process=True),
}
OURS, PEER = "with_qkov", "with_transformer_lens"
MOST_BYTES = 20 * 10**9
N_RUNS = 3
ENOUGH_SECONDS = 20  # no further run starts after this


def work(side, name, folder, started):
    """In the child process: run one job, and save its answer, times and peak memory."""
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    import torch

    module = importlib.import_module(side)
    inputs = torch.load(Path(folder, "inputs.pt"))
    model = module.load(inputs["source"])
    is_whole = name in JOBS and JOBS[name].is_whole_process
    times = []
    while len(times) < (1 if is_whole else N_RUNS) and sum(times) < ENOUGH_SECONDS:
        start = float(started) if is_whole else time.time()
        answer = getattr(module, name)(model, inputs)
        times.append(time.time() - start)
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    torch.save({"answer": answer, "times": times, "peak": peak}, Path(folder, "result.pt"))


def measure(side, name, folder):
    import torch

    is_whole = name in JOBS and JOBS[name].is_whole_process
    times = []
    while not times or (is_whole and len(times) < N_RUNS and sum(times) < ENOUGH_SECONDS):
        command = [sys.executable, __file__, "--child", side, name, folder, str(time.time())]
        child = subprocess.run(command, capture_output=True, text=True, check=False)
        if "allocate memory" in child.stderr:
            return None
        if child.returncode:
            sys.exit(f"{side} failed at {name}:\n{child.stderr}")
        result = torch.load(Path(folder, "result.pt"))
        times += result["times"]
    return result | {"first": times[0], "best": min(times)}


def compare(name, folder):
    job, ours, peer = JOBS[name], measure(OURS, name, folder), measure(PEER, name, folder)
    if peer is None:
        print(f"| {job.title} | {_cell(ours)} | over {MOST_BYTES / 1e9:.0f} GB | | | |", flush=True)
        return True
    gap = None if job.tolerance is None else float((ours["answer"] - peer["answer"]).abs().max())
    ratio = peer["best"] / ours["best"]
    cells = [
        job.title,
        *map(_cell, (ours, peer)),
        f"{ratio:.1f}×",
        f"{job.target}×" + " (missed)" * (ratio < job.target),
        "" if gap is None else f"{gap:.0e}",
    ]
    print("|", " | ".join(cells), "|", flush=True)
    return gap is None or gap <= job.tolerance


def _cell(result):
    return f"{result['best']:.2f} s ({result['first']:.2f}), {result['peak'] / 1e9:.1f} GB"


def main(model_name, names):
    import jobs
    import models
    import torch

    import qkov

    with tempfile.TemporaryDirectory() as folder:
        source = models.source(model_name, Path(folder))
        model, (clean, corrupted, *_) = qkov.load(source), jobs.patching_prompts()
        texts = {"sentence": jobs.SENTENCE, "clean": clean, "corrupted": corrupted}
        inputs = {name: model.tokenize(text) for name, text in texts.items()}
        inputs |= {"source": source, "repeats": qkov.repeated_tokens(model).ids}
        torch.save(inputs, Path(folder, "inputs.pt"))
        print("| Job | qkov | TransformerLens | Faster by | Target | Largest difference |")
        print("|---|---|---|---|---|---|")
        disagreeing = [name for name in names if name in JOBS and not compare(name, folder)]
        if "explain" in names:
            forward, explain = (
                measure(OURS, n, folder)["best"] for n in ("forward_30", "explain_30")
            )
            print(
                f"\nExplaining 30 tokens: {explain:.2f} s, {explain / forward:.1f} forward passes."
            )
    if disagreeing:
        sys.exit(f"The answers disagree on: {', '.join(disagreeing)}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}, explain; or all")
    parser.add_argument("--model", default="gpt2", choices=["gpt2", "pythia", "smollm2", "medium"])
    parser.add_argument("--child", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - {*JOBS, "explain"}:
        parser.error(f"no such job: {', '.join(unknown)}")
    if arguments.child:
        work(*arguments.child)
    else:
        main(arguments.model, arguments.jobs or [*JOBS, "explain"])
