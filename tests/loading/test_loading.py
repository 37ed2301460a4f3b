import copy
import json
import shutil
from unittest.mock import Mock

import huggingface_hub
import pytest
import samples
import torch
import transformers
from dense import assert_close
from huggingface_hub import errors
from safetensors.torch import load_file, save_file

import qkov
from qkov.loading.load import FAMILIES
from qkov.loading.settings import Settings

REAL = [
    "openai-community/gpt2",
    "distilbert/distilgpt2",
    "EleutherAI/pythia-70m",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "EleutherAI/gpt-neo-125m",
]


@torch.no_grad()
def assert_matches(model, reference, ids):
    """Our error against float64 is at most 1e-4 plus five times that of transformers in float32."""

    def outputs(dtype):
        output = copy.deepcopy(reference).to(dtype)(ids, output_attentions=True)
        return output.logits, output.logits, torch.stack(output.attentions)

    run = model.run(ids, keep="pattern")
    ours = model(ids), run.logits, run["pattern"]
    for mine, single, double in zip(
        ours, outputs(torch.float32), outputs(torch.float64), strict=True
    ):
        assert_close(mine, double, 1e-4 + 5 * float((single - double).abs().max()))


def edit_config(folder, remove=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(
        json.dumps({k: config[k] for k in config if k not in remove})
    )


@pytest.fixture
def scratch(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "model")


@pytest.mark.parametrize("name", samples.CONFIGS)
def test_random_models_match_from_memory_and_from_a_folder(name, tmp_path):
    reference = samples.hf_model(name)
    reference.save_pretrained(tmp_path)
    for source in (reference, tmp_path, str(tmp_path)):
        assert_matches(qkov.load(source), reference, samples.ids(2, 40))


@pytest.mark.parametrize("name", REAL)
def test_real_models_match(pretrained, name):
    model, text = pretrained(name), "After John and Mary went to the café, John gave a bottle to"
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = model.tokenize(text)
    assert ids.tolist() == [
        [tokenizer.bos_token_id, *tokenizer.encode(text, add_special_tokens=False)]
    ]
    assert_matches(model, reference, ids)
    assert torch.equal(qkov.load(reference).tokenize(text), ids)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("name", samples.FAMILIES)
def test_shards_of_any_float_type(name, dtype, tmp_path):
    reference = samples.hf_model(name)
    for weight in reference.parameters():
        weight.data = weight.data.to(dtype)
    reference.save_pretrained(tmp_path, max_shard_size="8KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    model = qkov.load(tmp_path)
    assert_matches(model, reference, samples.ids(1, 9))
    assert qkov.copying_scores(model).values.isfinite().all()


def test_older_rotary_keys(tmp_path):
    reference = samples.hf_model("llama-3")
    reference.save_pretrained(tmp_path)
    scaling = {key: value for key, value in samples.LLAMA3.items() if key != "rope_theta"}
    edit_config(tmp_path, ["rope_parameters"], rope_theta=100, rope_scaling=scaling)
    assert_matches(qkov.load(tmp_path), reference, samples.ids(1, 40))


@pytest.mark.parametrize(
    ("name", "remove", "older"),
    [
        ("qwen2", ["rope_parameters", "layer_types"], {"rope_theta": 10000}),
        (
            "qwen2-yarn",
            ["rope_parameters"],
            {"rope_theta": 9, "rope_scaling": {"type": "yarn", "factor": 4, "beta_fast": 2}},
        ),
        ("gemma2", ["rope_parameters", "layer_types"], {"hidden_act": "gelu"}),
        (
            "gemma3",
            ["rope_parameters", "layer_types"],
            {"rope_theta": 500, "rope_local_base_freq": 20, "sliding_window_pattern": 2}
            | {"rope_scaling": {"rope_type": "linear", "factor": 4}},
        ),
        (
            "phi3",
            ["rope_parameters"],
            {"rope_scaling": {"type": "su", "short_factor": [1, 1.5], "long_factor": [3, 7]}}
            | {
                "partial_rotary_factor": 0.7,
                "auto_map": {"AutoModelForCausalLM": "m.Phi3ForCausalLM"},
            },
        ),
        ("neo", ["attention_layers"], {}),
    ],
)
def test_older_key_names(name, remove, older, tmp_path):
    reference = samples.hf_model(name)
    reference.save_pretrained(tmp_path)
    edit_config(tmp_path, remove, **older)
    assert_matches(qkov.load(tmp_path), reference, samples.ids(1, 40))


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"gemma3"}))
def test_a_config_that_leaves_out_every_default(family):
    full, bare = (
        Settings(values)
        for values in (transformers.AutoConfig.for_model(family).to_dict(), {"model_type": family})
    )
    assert FAMILIES[family].read_config(bare) == FAMILIES[family].read_config(full)
    assert (
        bare.get("tie_word_embeddings", family in ("gpt2", "gpt_neo"))
        == full.values["tie_word_embeddings"]
    )


def test_the_language_model_of_a_gemma_that_reads_images(tmp_path):
    text = samples.hf_model("gemma3", final_logit_softcapping=None, bos_token_id=2)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text.config, vision_config=vision, mm_tokens_per_image=4
    )
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path)
    text.set_attn_implementation("eager")
    for source in (whole, tmp_path):
        assert_matches(qkov.load(source), text, samples.ids(1, 12))
        assert qkov.load(source).vocabulary.start_id == 2


def test_longrope_follows_each_text_s_own_length():
    reference = samples.hf_model("phi3")
    model, short, long = qkov.load(reference), samples.ids(5), samples.ids(9)
    assert_matches(model, reference, short[None])
    together = model([short, long])
    assert_close(together[0, :5], model(short)[0], 1e-4)
    assert_close(together[1], model(long)[0], 1e-4)
    assert (together[1, :5] - together[0, :5]).abs().max() > 0.1  # the same five tokens
    centred = together[1, 3, 7] - together[1, 3].mean()
    assert_close(qkov.expand_logit(model, long, 7, position=3).total, centred, 1e-4)


@pytest.mark.parametrize("name", ["gpt2", "neo", "gemma3", "phi3", "olmo2"])
def test_verify_agrees(name, tmp_path):
    samples.hf_model(name).save_pretrained(tmp_path)
    outcome = qkov.verify(tmp_path)
    assert (outcome.holds, outcome.n_tokens, outcome.untested) == (True, 40, [])
    assert all(0 < error < allowed < 0.01 for _, error, allowed in outcome.rows)


def test_a_pickled_checkpoint(scratch, tiny):
    torch.save(load_file(scratch / "model.safetensors"), scratch / "pytorch_model.bin")
    (scratch / "model.safetensors").unlink()
    assert torch.equal(qkov.load(scratch)("the cat"), tiny("the cat"))


def test_a_pickle_that_holds_more_than_tensors_is_refused(scratch):
    (scratch / "model.safetensors").unlink()
    torch.save({"x": shutil.which}, scratch / "pytorch_model.bin")
    with pytest.raises(qkov.LoadError, match=r"pytorch_model\.bin"):
        qkov.load(scratch)


def test_a_model_in_memory_is_not_changed_and_may_not_change():
    reference = samples.hf_model("gpt2")
    before = copy.deepcopy(reference.state_dict())
    model = qkov.load(reference)
    qkov.copying_scores(model), qkov.probe_heads(model), qkov.expand_logit(model, [1, 2])
    torch.testing.assert_close(reference.state_dict(), before, atol=0, rtol=0)
    with torch.no_grad():
        reference.lm_head.weight += 1
    with pytest.raises(qkov.InputError, match="has changed"):
        model([1, 2])


@pytest.mark.parametrize("how", ["data", "fused"])
def test_training_that_torch_does_not_count_is_noticed(how):
    reference = samples.hf_model("gpt2")
    model = qkov.load(reference)
    for parameter in reference.parameters():
        parameter.grad = torch.ones_like(parameter)
        parameter.data -= float(how == "data")
    if how == "fused":
        torch.optim.AdamW(reference.parameters(), fused=True).step()
    with pytest.raises(qkov.InputError, match="has changed"):
        model([1, 2])


def test_a_callers_modes_do_not_outlast_the_call(folder):
    model, steering = qkov.load(folder), torch.zeros((), requires_grad=True)
    with torch.inference_mode(), torch.autocast("cpu"):
        model([1, 2]), model.head("1.0").full_ov(embedding="effective")
    model.run([1, 2, 3], edit={"resid.0": lambda x: x * (1 + steering)}).loss.backward()
    assert steering.grad != 0
    ours, fresh = (m.head("1.0").full_ov(embedding="effective") for m in (model, qkov.load(folder)))
    assert torch.equal(ours.left, fresh.left)


def test_a_model_in_memory_outlives_its_folder(scratch, tiny):
    reference = transformers.AutoModelForCausalLM.from_pretrained(scratch)
    shutil.rmtree(scratch)
    assert_close(qkov.load(reference)([1, 2]), tiny([1, 2]), 1e-5)


def test_a_model_too_large_to_keep_is_read_anew(folder, tiny, monkeypatch):
    monkeypatch.setattr("qkov.model.weights._RESIDENT_BYTES", 0)
    model = qkov.load(folder, dtype="float64")
    assert model.weights.attention(0).W_Q is not model.weights.attention(0).W_Q
    assert_close(model("the cat"), tiny("the cat"), 1e-4)


def test_gpt2_s_tokenizer_from_its_two_older_files(gpt2, tmp_path):
    samples.hf_model("neo", vocab_size=50257, bos_token_id=50256).save_pretrained(tmp_path)
    gpt2.vocabulary.tokenizer.model.save(str(tmp_path))
    text = "It's 9°C,\n  isn't it?<|endoftext|>Yes"
    assert qkov.load(tmp_path).tokens(text) == gpt2.tokens(text)


def test_tokenizers(scratch, folder, tiny):
    expected = tiny.tokenize("the cat sat")
    tokenizer = samples.byte_tokenizer()
    tokenizer.enable_truncation(1)
    tokenizer.enable_padding(length=9)
    (scratch / "tokenizer.json").unlink()
    for given in (folder, tokenizer):
        assert torch.equal(qkov.load(scratch, tokenizer=given).tokenize("the cat sat"), expected)
    assert tokenizer.truncation["max_length"] == 1
    with pytest.raises(qkov.InputError, match="no tokenizer"):
        qkov.load(scratch)("the cat")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gpt2", {"model_type": "bert"}, "model_type='bert'"),
        ("gpt2", {"activation_function": "mish"}, "activation_function='mish'"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("gpt2", {"n_embd": "24"}, "n_embd must be int"),
        ("gpt2", {"n_head": 0}, "n_head must be positive"),
        ("gpt2", {"n_head": 5}, "5 heads"),
        ("gpt2", {"n_layer": 2}, r"does not account for, such as h\.2"),
        ("gpt2", {"n_layer": 4}, r"lack the tensor h\.3"),
        ("gpt2", {"vocab_size": 60}, r"\[50, 24\].*\[60, 24\]"),
        ("gpt2", {"tie_word_embeddings": False}, "lm_head"),
        ("neox", {"is_causal": False}, "is_causal"),
        ("llama", {"rope_parameters": {"rope_type": "proportional"}}, "rope_type='proportional'"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 2, "mscale": 2}}, "mscale"),
        ("llama", {"sliding_window": 4}, "sliding_window"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ("phi3", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ("phi3", {"rope_parameters": samples.LONGROPE | {"long_factor": [1]}}, "list of 2"),
        ("mistral", {"layer_types": ["full_attention"] * 3}, "layer_types"),
        ("qwen3", {"layer_types": ["linear_attention"] * 3}, "layer_types"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("neo", {"attention_layers": ["local", "sparse", "local"]}, "global or local"),
        ("llama", {"rope_parameters": {"mrope_section": [1]}}, "mrope_section"),
        ("llama", {"rope_parameters": {"rope_type": "llama3"}}, "needs factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"attention_bias": False}, "does not account for"),
    ],
)
def test_configs_that_are_refused_by_name(name, changes, message, tmp_path):
    samples.hf_model(name).save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(qkov.QkovError, match=message):
        qkov.load(tmp_path)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("share", [0, 0.01, 0.9])
def test_truncated_files(scratch, file, share):
    content = (scratch / file).read_bytes()
    (scratch / file).write_bytes(content[: int(share * len(content))])
    with pytest.raises(qkov.LoadError, match=file):
        qkov.load(scratch)


def test_a_missing_shard(tmp_path):
    samples.hf_model("gpt2").save_pretrained(tmp_path, max_shard_size="8KB")
    (shard := next(tmp_path.glob("model-00002*"))).unlink()
    with pytest.raises(qkov.LoadError, match=shard.name):
        qkov.load(tmp_path)


@pytest.mark.parametrize("part", ["attn", "mlp"])
def test_weights_that_hold_nan(scratch, part):
    tensors = {name: t.clone() for name, t in load_file(scratch / "model.safetensors").items()}
    tensors[f"transformer.h.0.{part}.c_proj.weight"][0, 0] = torch.nan
    save_file(tensors, scratch / "model.safetensors")
    with pytest.raises(qkov.QkovError, match="NaN"):
        qkov.probe_heads(qkov.load(scratch))


@pytest.mark.parametrize(
    ("kind", "status", "message"),
    [
        (errors.GatedRepoError, 403, "gated"),
        (errors.RepositoryNotFoundError, 401, "does not offer"),
        (errors.RevisionNotFoundError, 404, "no revision 'v9'"),
        (errors.LocalEntryNotFoundError, None, "cannot be reached"),
    ],
)
def test_the_hub_s_refusals(kind, status, message, monkeypatch):
    def refuse(*args, **kwargs):
        if status is None:
            raise kind("no")
        raise kind("no", response=Mock(status_code=status, headers={}))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(qkov.LoadError, match=message):
        qkov.load("owner/name", revision="v9")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": torch.float16}, "float32"),
        ({"device": "abacus"}, "abacus"),
        ({"revision": "a"}, "folder"),
    ],
)
def test_bad_options(folder, options, message):
    with pytest.raises(qkov.QkovError, match=message):
        qkov.load(folder, **options)
