"""Run `qkov reproduce` in full for some seeds, and measure how strong the induction heads are.

python benchmarks/reproduce.py FOLDER SEED...
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import qkov
from qkov.paper.two_layers import PERIODS, second_pass_gain


def run(folder, seed):
    start = time.time()
    command = [sys.executable, "-m", "qkov", "reproduce", "-o", folder, "--seed", str(seed)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    seconds = time.time() - start
    if not (folder / "claims.json").exists():
        sys.exit(done.stderr)
    claims, model = json.loads((folder / "claims.json").read_text()), qkov.load(folder / "2L")
    prefix = [qkov.probe_heads(model, period=period).prefix_matching.max() for period in PERIODS]
    cells = [
        str(seed),
        f"{seconds:.0f} s",
        f"{sum(claim['holds'] for claim in claims)} of {len(claims)}",
        ", ".join(f"{score:.2f}" for score in prefix),
        ", ".join(f"{second_pass_gain(model, period, seed):.1f}" for period in PERIODS),
    ]
    print("|", " | ".join(cells), "|", flush=True)
    return done.returncode


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    print(f"| Seed | Time | Claims | Prefix matching at periods {PERIODS} | Nats saved |")
    print("|---|---|---|---|---|")
    sys.exit(max([run(Path(sys.argv[1], seed), int(seed)) for seed in sys.argv[2:]]))
