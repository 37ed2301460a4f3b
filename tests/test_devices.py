"""CUDA gives the CPU's answers: on a real device if there is one, and else on a stand-in."""

from types import SimpleNamespace

import pytest
import samples
import torch
from analyses import ALL
from dense import assert_close
from devices import PretendCuda

import qkov

TEXT = [1, 2, 3, 9, 2, 3, 7]
FURTHER = {
    "bugs": lambda m, t: qkov.skip_trigram_bugs(m, "1.0", samples.PROSE * 3),
    "all skip-trigrams": lambda m, t: qkov.skip_trigrams(m, "1.0"),
    "QK circuit": lambda m, t: qkov.circuit_rows(m, "1.0", "QK"),
    "neuron": lambda m, t: qkov.expand_neuron(m, t, 1, 2),
    "in context": lambda m, t: qkov.in_context_learning(m, samples.ids(2, 40), ablate=["0.0"]),
    "history": lambda m, t: qkov.measure_training([m, m], samples.ids(2, 40)),
    "frequencies": lambda m, t: (
        qkov.qk_by_frequency(m, "1.0") if m.config.positions == "rotary" else qkov.erasers(m)
    ),
}


@pytest.fixture
def cuda(monkeypatch):
    if torch.cuda.is_available():
        yield "cuda"
        return
    memory = SimpleNamespace(total_memory=2**33)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: memory)
    with PretendCuda():
        yield "cuda"


@pytest.fixture(scope="module", params=["gpt2", "gemma3", "phi3"])
def saved(request, tmp_path_factory):
    path, tokenizer = tmp_path_factory.mktemp("model"), samples.byte_tokenizer()
    heads = {} if request.param == "gpt2" else {"num_attention_heads": 4, "hidden_size": 24}
    samples.hf_model(request.param, vocab_size=tokenizer.get_vocab_size(), **heads).save_pretrained(
        path
    )
    tokenizer.save(str(path / "tokenizer.json"))
    return path


def test_mixing_devices_is_an_error(cuda):
    there = torch.ones(2, device=cuda)
    for mix in (lambda: there + torch.ones(2), lambda: torch.ones(2)[there.long()]):
        with pytest.raises(RuntimeError, match="device"):
            mix()


@pytest.mark.parametrize("name", ALL | FURTHER)
def test_analyses_agree(saved, cuda, name):
    analysis = (ALL | FURTHER)[name]
    here, there = (
        analysis(qkov.load(saved, device=d, dtype="float64"), TEXT) for d in ("cpu", cuda)
    )
    for ours, theirs in zip(here.table().rows, there.table().rows, strict=True):
        assert [pytest.approx(x, abs=1e-6) if isinstance(x, float) else x for x in ours] == list(
            theirs
        )
    assert there.to_dict()["notes"] == here.notes()
    assert repr(there)
    assert not hasattr(there, "plot") or there.plot().data


def test_a_run_and_a_circuit_agree(saved, cuda):
    models = [qkov.load(saved, device=device) for device in ("cpu", cuda)]
    here, there = (m.run([TEXT, TEXT[:3]], edit={"scores.1.0": torch.ones(7)}) for m in models)
    assert there.logits.is_cuda
    assert_close(there.logits.cpu(), here.logits, 1e-3)
    here, there = (m.head("1.1").full_qk(range(1, 4)).topk(3)[0].cpu() for m in models)
    assert_close(there, here, 1e-3)


@pytest.mark.parametrize("saved", ["gemma3"], indirect=True)
def test_reports_agree(saved, cuda, tmp_path):
    models = [qkov.load(saved, device=device) for device in ("cpu", cuda)]
    here, there = (qkov.write_report(m, tmp_path / "r.html", texts="the cat") for m in models)
    assert here == there


def test_training_agrees(cuda, tmp_path):
    recipe = {"steps": 4, "context": 16, "batch_tokens": 64, "precision": "float32"}
    here, there = (
        qkov.train([samples.PROSE * 100], output=tmp_path / device, device=device, **recipe)
        for device in ("cpu", cuda)
    )
    assert_close(there("the cat").cpu(), here("the cat"), 0.05)
