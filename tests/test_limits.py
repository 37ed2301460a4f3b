"""Too much work, too little memory, a full disk and a closed pipe."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import samples
import torch

import qkov

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and /proc")


def shell(command, *arguments):
    """`python` is this one, with this qkov. The arguments are $1, $2 and so on."""
    variables = {"PYTHONPATH": str(Path(qkov.__file__).parents[1])}
    variables["OMP_NUM_THREADS"] = "1"  # each thread's buffers count against a memory cap
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        ["bash", "-c", command, "bash", *map(str, arguments)],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        check=False,
    )


TOO_LARGE = """
import sys, torch, qkov
model = qkov.load(sys.argv[1])
ids = torch.ones(1, 1024, dtype=torch.long)
for act in [
    lambda: model.head("5.5").full_ov().dense(),
    lambda: model.head("5.5").full_qk().topk(40_000),
    lambda: qkov.expand_logit(model, "Hello", max_paths=10**12),
    lambda: model.run(ids.expand(64, -1), keep="pattern"),
    lambda: model.run(ids.expand(4096, -1)),
    lambda: model(ids.expand(64, -1)),
]:
    try:
        act()
    except qkov.QkovError as error:
        print(error)
print(model.head("5.5").full_ov().topk(1)[0].shape)
"""


@linux_only
def test_under_a_memory_cap_work_is_chunked_or_refused_with_its_size(gpt2):
    done = shell('ulimit -d 2500000; python -c "$1" "$2"', TOO_LARGE, gpt2.name)
    said = [
        "2,525,766,049 numbers (10.1 GB in float32), and the limit is 1,073,741,824. Take some",
        "Take fewer rows or a smaller k",
        "Lower max_paths",
        "38.7 GB",
        "One layer's activations would hold 12,884,901,888",
        "model.run(text).loss",
        "torch.Size([50257, 1])",
    ]
    lines = done.stdout.splitlines()
    assert [part in line for part, line in zip(said, lines, strict=True)] == [True] * 7, done.stderr


@linux_only
def test_running_out_of_memory_gets_one_message(gpt2):
    done = shell('ulimit -d 1500000; python -m qkov attention "$1" "$2"', gpt2.name, " a" * 1000)
    assert (done.returncode, done.stderr.splitlines()[-1][:21]) == (2, "Error: Out of memory.")


LOADING = """
import re, sys, qkov, qkov.loading.load
def used(): return int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
before = used()
model = qkov.load(sys.argv[1])
model([1, 2, 3])
print(used() - before)
"""


@linux_only
def test_loading_makes_no_second_copy_of_the_weights(gpt2):
    assert int(shell('python -c "$1" "$2"', LOADING, gpt2.name).stdout) < 0.5 * 124e6 * 4


@linux_only
@pytest.mark.parametrize("options", ["--json", "--top 9999"])
def test_output_piped_to_head_ends_quietly(folder, options):
    done = shell(
        f'python -m qkov bigrams "$1" "$2" -k 200 {options} | head -c 9', folder, samples.PROSE * 3
    )
    assert (len(done.stdout), done.stderr) == (9, "")


@linux_only
@pytest.mark.parametrize("options", ["--json", ""])
def test_output_to_a_full_disk_gets_one_message(folder, options):
    done = shell(f'python -m qkov bigrams "$1" {options} > /dev/full', folder)
    assert (done.returncode, done.stderr) == (
        2,
        "Error: Cannot write the output: No space left on device.\n",
    )


@linux_only
def test_a_write_that_fails_half_way_keeps_the_earlier_report(folder, tmp_path):
    (path := tmp_path / "r.html").write_text("earlier")
    done = shell('ulimit -f 1000; python -m qkov report "$1" -o "$2"', folder, path)
    assert (done.returncode, "File too large" in done.stderr) == (2, True)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("earlier", [path])


def test_a_full_disk_is_found_before_the_work(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=1_000_000))
    monkeypatch.delattr("qkov.report.explorer.survey")
    monkeypatch.delattr("qkov.training.trainer._take_steps")
    with pytest.raises(qkov.InputError, match=r"1\.0 MB free, and this needs 5\.0 MB"):
        qkov.write_report(tiny, tmp_path / "r.html")
    assert not list(tmp_path.iterdir())
    with pytest.raises(qkov.InputError, match=r"1\.0 MB free"):
        qkov.train([samples.PROSE * 100], output=tmp_path, context=16)


def test_the_patterns_of_one_long_text_are_refused():
    weights = samples.random_weights(W_pos=False)
    model = qkov.Model.from_weights(**weights, positions="rotary", n_ctx=2**17)
    with pytest.raises(qkov.TooLargeError, match="attention patterns"):
        qkov.probe_heads(model, torch.ones(2**16, dtype=torch.long))
