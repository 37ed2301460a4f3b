"""Each job through qkov's public calls."""

import tempfile
from pathlib import Path

import jobs
import torch

import qkov


def load(source):
    return qkov.load(source)


def first_logits(model, inputs):
    return model(inputs["sentence"]).log_softmax(-1)


def logits_16(model, inputs):
    return model(jobs.LONG[:, :16])[0, -1].log_softmax(-1)


def logits_1024(model, inputs):
    return model(jobs.LONG)[0, -1].log_softmax(-1)


def patterns_1024(model, inputs):
    return model.run(jobs.LONG, keep="pattern")["pattern.1"][0, :, -1].clone()


def composition(model, inputs):
    return torch.stack([qkov.composition_scores(model, kind).values for kind in "QKV"])


def copying(model, inputs):
    return qkov.copying_scores(model).values


def top_10(model, inputs):
    return model.head("5.5").full_ov().topk(10)[0]


def probes(model, inputs):
    p = qkov.probe_heads(model)
    return torch.stack([p.prefix_matching, p.previous_token, p.duplicate_token, p.copying])


def patching(model, inputs):
    return qkov.patch_heads(model, *jobs.patching_prompts()).values


def ablation(model, inputs):
    return qkov.ablate_heads(model, jobs.ABLATED).values


def report(model, inputs):
    with tempfile.TemporaryDirectory() as folder:
        qkov.write_report(model, Path(folder, "report.html"))


def forward_30(model, inputs):
    model(jobs.ABLATED[:1, :30])


def explain_30(model, inputs):
    qkov.expand_logit(model, jobs.ABLATED[:1, :30]).to_frame()
