"""Time qkov beside TransformerLens on GPT-2 small, and check that their answers agree.

    pip install ".[bench]" && python benchmarks/compare.py [JOB...]

Each side of each job has a process to itself, one at a time. Linux only, for its peak memory.
"""

import argparse
import importlib
import re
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


JOBS = {
    "first_logits": Job("Process start to first logits", 3, 1e-3, is_whole_process=True),
    "composition": Job("Q-, K- and V-composition", 25, 1e-5),
    "copying": Job("Copying scores", 25, 1e-4),
    "top_10": Job("Top 10 of every row of a full OV circuit", 8, 1e-4),
    "probes": Job("Head probes", 2, 1e-4),
    "patching": Job("Patching 144 heads, 8 prompts", 6, 1e-3),
    "ablation": Job("Ablating 144 heads, 128 tokens", 1.5, 1e-4),
    "report": Job("Whole report, against load + composition + copying", 2, is_whole_process=True),
}
OURS, PEER = "with_qkov", "with_transformer_lens"
N_RUNS = 3
ENOUGH_SECONDS = 20  # no further run starts after this


def work(side, name, folder, started):
    """In the child process: run one job, and save its answer, times and peak memory."""
    import torch

    module = importlib.import_module(side)
    model, inputs = module.load(), torch.load(Path(folder, "inputs.pt"))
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
        if child.returncode:
            sys.exit(f"{side} failed at {name}:\n{child.stderr}")
        result = torch.load(Path(folder, "result.pt"))
        times += result["times"]
    return result | {"first": times[0], "best": min(times)}


def compare(name, folder):
    job, ours, peer = JOBS[name], measure(OURS, name, folder), measure(PEER, name, folder)
    gap = None if job.tolerance is None else float((ours["answer"] - peer["answer"]).abs().max())
    ratio = peer["best"] / ours["best"]
    cells = [
        job.title,
        *(f"{r['best']:.2f} s ({r['first']:.2f}), {r['peak'] / 1e9:.1f} GB" for r in (ours, peer)),
        f"{ratio:.1f}×",
        f"{job.target}×" + " (missed)" * (ratio < job.target),
        "" if gap is None else f"{gap:.0e}",
    ]
    print("|", " | ".join(cells), "|", flush=True)
    return gap is None or gap <= job.tolerance


def main(names):
    import jobs
    import torch

    import qkov

    with tempfile.TemporaryDirectory() as folder:
        repeats = qkov.repeated_tokens(qkov.load(jobs.MODEL)).ids
        torch.save({"repeats": repeats}, Path(folder, "inputs.pt"))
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
    parser.add_argument("--child", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - {*JOBS, "explain"}:
        parser.error(f"no such job: {', '.join(unknown)}")
    if arguments.child:
        work(*arguments.child)
    else:
        main(arguments.jobs or [*JOBS, "explain"])
