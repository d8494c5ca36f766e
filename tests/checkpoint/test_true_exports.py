"""An export, as plain transformers or peft loads it, is the model that trained."""

import json

import families
import peft
import pytest
import torch
from bases import END, load_strictly, logits_of, pretrained, save_base, small_tokenizer
from commands import figures, pretrain, refusal
from runs import At, assert_close, assert_same_run, metrics, train
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from framework import UserError

LORA = "model.lora={r: 2}", "optimizer.lr=5e-2"
QWEN2 = (
    "model.config={model_type: qwen2, hidden_size: 16, intermediate_size: 24, num_hidden_layers: 1, "
    "num_attention_heads: 2, num_key_value_heads: 2}"
)
TEXT = "the cat sees the moon. my friend follows 2024 birds"


def tensors_in(folder):
    return {name: each for file in folder.rglob("*.safetensors") for name, each in load_file(file).items()}


def add_tensors(base, **tensors):
    save_file(load_file(base / "model.safetensors") | tensors, base / "model.safetensors", {"format": "pt"})


def edit_config(folder, **keys):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | keys))


def family_base(name, folder):
    families.reference(name, folder)
    small_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("kind", ["bpe, vocab_size: 300", "char"])
def test_a_family_whose_class_has_rules_of_its_own_keeps_the_runs_tokenizer(tiny, kind):
    settings = QWEN2, f"tokenizer.train={{kind: {kind}}}"
    train(tiny("run", *settings, "run.stop_after_step=4"))
    train(config := tiny("run", *settings)), train(whole := tiny("whole", *settings))
    assert_same_run(config, whole)
    final = config.run.dir / "final"
    expected = Tokenizer.from_file(str(final / "tokenizer.json")).encode(TEXT).ids
    for trust in (None, True):
        assert AutoTokenizer.from_pretrained(final, trust_remote_code=trust).encode(TEXT) == expected
    for model in (config.run.dir, final):
        assert figures("eval", model)["eval/loss"] == pytest.approx(metrics(config)[-1]["eval/loss"], rel=1e-5)


def test_the_file_of_a_pretrained_models_tokenizer_decides(tiny, tmp_path):
    train(first := tiny("first", QWEN2, "tokenizer.train={vocab_size: 300}", "train.duration=1"))
    AutoModelForCausalLM.from_pretrained(first.run.dir / "final").save_pretrained(base := tmp_path / "base")
    saved = PreTrainedTokenizerFast(tokenizer_file=str(first.run.dir / "final/tokenizer.json"), eos_token=END)
    saved.save_pretrained(base)
    seen = []
    train(
        tiny("run", *pretrained(base), "train.duration=1"),
        callbacks=[At(1, lambda run: seen.append(run.tokenizer.encode(TEXT)))],
    )
    assert seen == [saved.encode(TEXT)]


def sentencepiece_like(path):
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    texts = ["abcdefghijklmnopqrstuvwxyz. <>H Home"]
    backend.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=34, special_tokens=["<unk>", "</s>"], show_progress=False)
    )
    backend.save(str(path))
    return path


def byte_level(path):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=[END], initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator(["Home"], trainer)
    backend.save(str(path))
    return path


@pytest.mark.parametrize(
    ("make", "added", "text"),
    [
        (byte_level, ["café", "Århus", "東京"], "un café, Århus 東京 é 鉄"),
        (byte_level, ["Hom"], "Hom at Home"),
        (sentencepiece_like, ["Hom", "<a>"], "Home Hom <a>b c"),
    ],
)
def test_text_with_added_tokens_decodes_to_itself(tiny, tmp_path, make, added, text):
    file = make(tmp_path / "tokenizer.json")
    settings = (
        f"tokenizer.pretrained={file}",
        f"tokenizer.add_tokens={json.dumps(added, ensure_ascii=False)}",
        "train.duration=2",
    )
    train(tiny("run", *settings, "run.stop_after_step=1")), train(config := tiny("run", *settings))
    tokenizer = AutoTokenizer.from_pretrained(config.run.dir / "final")
    assert tokenizer.decode(ids := tokenizer.encode(text)) == text
    assert set(tokenizer.convert_tokens_to_ids(added)) <= set(ids)
    if make is byte_level:
        assert len(tokenizer.encode("Home")) == 1


def test_a_token_that_would_share_a_bytes_id_is_refused(tiny, tmp_path):
    with pytest.raises(UserError, match="would share its id"):
        train(
            tiny("run", f"tokenizer.pretrained={byte_level(tmp_path / 'tokenizer.json')}", "tokenizer.add_tokens=[é]")
        )


@pytest.mark.parametrize("settings", [[], [*LORA, "model.lora.merge=true"], ["checkpoint.export_precision=bf16"]])
def test_tensors_that_transformers_has_no_place_for_are_carried(tiny, tmp_path, s3, settings):
    base, extra = (
        save_base(tmp_path / "base"),
        {"mtp.fc.weight": torch.randn(18, 36), "model.layers.2.eh_proj.weight": torch.randn(4, 4)},
    )
    add_tensors(base, **extra)
    train(config := tiny("run", *pretrained(base), *settings, "train.duration=1", f"checkpoint.mirror={s3.url}/run"))
    exports = [config.run.dir / "final"]
    if not settings:
        base.rename(tmp_path / "gone")
        exports.append(
            pretrain("export", f"{s3.url}/run", "--shard-size=5KB", f"--out={tmp_path / 'out'}") and tmp_path / "out"
        )
    for folder in exports:
        torch.testing.assert_close({name: tensors_in(folder)[name] for name in extra}, extra, rtol=0, atol=0)
        assert AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)[1]["missing_keys"] == set()


def test_the_tower_of_a_wrapper_stays_beside_its_language_model(tiny, tmp_path):
    from transformers import AutoModelForImageTextToText

    kind = CONFIG_MAPPING["mistral3"]
    AutoModelForImageTextToText.from_config(kind(**families.small(kind))).save_pretrained(base := tmp_path / "base")
    small_tokenizer().save_pretrained(base)
    train(config := tiny("run", *pretrained(base), "train.duration=1"))
    tower = {
        name: each for name, each in tensors_in(base).items() if "language_model" not in name and "lm_head" not in name
    }
    torch.testing.assert_close(tensors_in(config.run.dir / "final/rest-of-source"), tower, rtol=0, atol=0)
    load_strictly(config.run.dir / "final")


def test_a_weight_that_its_source_keeps_in_fp32_stays_so(tiny, tmp_path):
    AutoModelForCausalLM.from_pretrained(save_base(base := tmp_path / "base"), dtype=torch.bfloat16).save_pretrained(
        base
    )
    add_tensors(base, **{"model.norm.weight": (exact := 1 + torch.rand(18) / 1000)})
    train(config := tiny("run", *pretrained(base), "train.precision=bf16", "optimizer.lr=0", "train.duration=1"))
    exported = tensors_in(config.run.dir / "final")
    assert exported.pop("model.norm.weight").equal(exact) and {each.dtype for each in exported.values()} == {
        torch.bfloat16
    }


def test_a_weight_that_fp16_cannot_hold_is_not_exported_as_infinity(tiny, tmp_path):
    add_tensors(base := save_base(tmp_path / "base"), **{"model.norm.weight": torch.full((18,), 1e5)})
    train(config := tiny("run", *pretrained(base), "train.duration=1"))
    assert "too large for fp16" in refusal("export", config.run.dir, "--precision=fp16")


@pytest.mark.parametrize("start", ["pretrained", "config", "merged"])
def test_quantized_weights_train_as_plain_ones_and_the_config_says_so(tiny, tmp_path, start):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "num_attention_heads": 2}
    stored = load_file((base := save_base(tmp_path / "base", **sizes)) / "model.safetensors") | {
        "mtp.q_proj.weight": torch.randn(32, 32)
    }
    plain = {}
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        stored[name], stored[f"{name}_scale_inv"] = (
            (stored[name] * 64).to(torch.float8_e4m3fn),
            torch.full((2, 2), 1 / 64),
        )
        plain[name] = stored[name].float() / 64
    save_file(stored, base / "model.safetensors", {"format": "pt"})
    edit_config(
        base, quantization_config={"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    )
    settings = {"pretrained": [], "config": [f"model.config={base}"], "merged": ["model.lora={r: 2, merge: true}"]}[
        start
    ]
    train(config := tiny("run", *pretrained(base), *settings, "optimizer.lr=0", "train.duration=1"))
    assert "quantization_config" not in (config.run.dir / "final/config.json").read_text()
    exported = tensors_in(config.run.dir / "final")
    assert not [name for name in exported if "scale" in name]
    if start != "config":
        torch.testing.assert_close({name: exported[name].float() for name in plain}, plain)


def test_a_quantization_that_cannot_be_undone_is_refused(tiny, tmp_path):
    edit_config(base := save_base(tmp_path / "base"), quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.raises(UserError, match="quantized with gptq"):
        train(tiny("run", *pretrained(base)))


@pytest.mark.parametrize(
    ("name", "rope"),
    [
        ("llama", "{rope_theta: 500000}"),
        ("llama", "{rope_theta: 500000, rope_scaling: {rope_type: yarn, factor: 4}}"),
        ("gpt_neox", "{rotary_emb_base: 500, rotary_pct: 0.5}"),
        ("gemma3_text", "{rope_theta: 500, rope_local_base_freq: 50}"),
    ],
)
def test_an_export_states_rope_in_the_keys_of_transformers_4_too(tiny, tmp_path, name, rope):
    """Version 5 still reads those keys. `test_transformers_4.py` uses version 4 itself."""
    train(
        config := tiny(
            "run", f"model.config={family_base(name, tmp_path / 'base')}", f"model.overrides={rope}", "train.duration=1"
        )
    )
    expected = AutoConfig.from_pretrained(final := config.run.dir / "final").rope_parameters
    older = json.loads((final / "config.json").read_text())
    del older["rope_parameters"]
    found = CONFIG_MAPPING[name].from_dict(older).rope_parameters
    assert found == expected and "500" in str(found)
    assert json.loads((final / "tokenizer_config.json").read_text())["tokenizer_class"] == "PreTrainedTokenizerFast"


@pytest.mark.parametrize(
    "setting", ["model.overrides.rope_theta=50", "train.stages=[{start: 2, overrides: {rope_theta: 50}}]"]
)
def test_a_setting_that_an_adapter_cannot_hold_needs_a_merge(tiny, tmp_path, setting):
    settings = (
        *pretrained(save_base(tmp_path / "base")),
        *LORA,
        setting,
        "train.duration=4",
        "checkpoint.milestones=[4]",
    )
    with pytest.raises(UserError, match="An adapter has no place for"):
        train(tiny("run", *settings))
    seen = []
    train(
        config := tiny("run", *settings, "model.lora.merge=true"),
        callbacks=[At(4, lambda run: seen.append(logits_of(run.model)))],
    )
    for name in ("final", "exports/step-00000004"):
        torch.testing.assert_close(logits_of(load_strictly(config.run.dir / name)), seen[0])
    assert "Add --merge" in refusal("export", config.run.dir, f"--out={tmp_path / 'adapter'}")


@pytest.mark.parametrize(("name", "more"), [("llama", []), ("qwen3_moe", ["tokenizer.add_tokens=[moon]"])])
def test_the_mean_of_adapters_is_the_mean_of_the_merged_models(tiny, tmp_path, name, more):
    base = family_base(name, tmp_path / "base")
    runs = [
        tiny(f"run{seed}", *pretrained(base), *LORA, *more, f"run.seed={seed}", "train.duration=3") for seed in (0, 1)
    ]
    for config in runs:
        train(config)
    each = [
        peft.AutoPeftModelForCausalLM.from_pretrained(run.run.dir / "final").merge_and_unload().state_dict()
        for run in runs
    ]
    folders = [run.run.dir for run in runs]
    assert "Add --merge" in refusal("export", *folders, f"--out={tmp_path / 'mean'}")
    pretrain("export", *folders, "--merge", f"--out={tmp_path / 'mean'}")
    torch.testing.assert_close(
        load_strictly(tmp_path / "mean").state_dict(), {key: (each[0][key] + each[1][key]) / 2 for key in each[0]}
    )


@pytest.mark.parametrize("name", ["qwen3_5_moe_text", "gpt_oss", "qwen3_moe"])
@pytest.mark.parametrize("targets", ["all-linear", "[gate_proj, up_proj, down_proj]"])
def test_routed_experts_get_adapters_in_every_family(tiny, tmp_path, name, targets):
    base = family_base(name, tmp_path / "base")
    train(
        config := tiny(
            "run",
            *pretrained(base),
            *LORA,
            f"model.lora.targets={targets}",
            "model.lora.merge=true",
            "train.duration=2",
        )
    )
    before, after = (
        dict(AutoModelForCausalLM.from_pretrained(each).named_parameters()) for each in (base, config.run.dir / "final")
    )
    stacked = [key for key, each in before.items() if ".experts." in key and each.ndim == 3]
    assert stacked and not any(after[key].equal(before[key]) for key in stacked)


@pytest.mark.parametrize("layout", ["parallel.fsdp=true", "parallel.sequence=2", "train.deepspeed=zero3"])
@pytest.mark.slow
def test_adapters_on_experts_train_on_other_layouts_as_in_one_process(tiny, tmp_path, layout):
    settings = (
        *pretrained(family_base("qwen3_moe", tmp_path / "base")),
        *LORA,
        "train.duration=3",
        "train.micro_batch_size=3",
    )
    assert_close(train(tiny("split", *settings, layout), 2), train(tiny("alone", *settings)), 1e-4)


@pytest.mark.parametrize("key", ["expert", "tensor"])
def test_a_layout_that_cannot_split_adapted_experts_says_so(tiny, tmp_path, key):
    base = family_base("qwen3_moe", tmp_path / "base")
    with pytest.raises(UserError, match=r"model\.lora\.targets"):
        train(tiny("run", *pretrained(base), *LORA, f"parallel.{key}=2"), 2)


def test_a_family_that_transformers_would_save_wrongly_is_refused_before_it_trains(tiny, monkeypatch):
    from framework.export import folder

    def swapping(model, tensors):
        return {
            name.replace("gate_proj", "x").replace("up_proj", "gate_proj").replace(".x.", ".up_proj."): each
            for name, each in tensors.items()
        }

    monkeypatch.setattr(folder, "revert_weight_conversion", swapping)
    with pytest.raises(UserError, match="gives other logits once it is exported"):
        train(config := tiny())
    assert not (config.run.dir / "metrics.jsonl").exists()


@pytest.mark.parametrize("name", ["roberta", "modernbert-decoder"])
def test_a_family_that_needs_a_padding_token_says_how_to_get_one(tiny, tmp_path, name):
    fresh = f"model.config={family_base(name, tmp_path / 'base')}", "train.duration=1"
    with pytest.raises(UserError, match="needs a padding token") as refused:
        train(tiny("run", *fresh, "tokenizer.train={kind: bpe, vocab_size: 270}"))
    assert "its id, 270," in str(refused.value)
    padded = "tokenizer={train: {kind: bpe, vocab_size: 270}, add_tokens: [<pad>]}", "model.overrides.pad_token_id=270"
    assert train(tiny("run", *fresh, *padded, "model.overrides.max_position_embeddings=300"))


@pytest.mark.parametrize(
    ("name", "key"), [("llama", "rope_theta"), ("gemma3_text", "rope_theta"), ("qwen3_moe", "num_experts")]
)
def test_the_older_keys_of_an_export_do_not_outrank_an_override(tiny, tmp_path, name, key):
    train(first := tiny("first", f"model.config={family_base(name, tmp_path / 'base')}", "train.duration=1"))
    settings = f"model.config={first.run.dir / 'final'}", f"model.overrides.{key}=6", "train.duration=1"
    train(second := tiny("second", *settings))
    found = AutoConfig.from_pretrained(second.run.dir / "final")
    rope = found.rope_parameters.get("full_attention", found.rope_parameters)
    assert (
        rope.get(key, getattr(found, key, None))
        == json.loads((second.run.dir / "final/config.json").read_text())[key]
        == 6
    )


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_head_is_the_sources_whatever_the_config_says_of_tying(tiny, tmp_path, ranks):
    base, still = save_base(tmp_path / "base", tie_word_embeddings=True), ("train.duration=1", "optimizer.lr=1e-9")
    embedding = load_strictly(base).get_input_embeddings().weight
    untie = "model.overrides.tie_word_embeddings=false"
    for name, head in (("tied", embedding), ("apart", embedding.flip(0))):
        if name == "apart":
            add_tensors(base, **{"lm_head.weight": head.detach()})
            with pytest.raises(UserError, match="the files hold different values"):
                train(tiny("refused", *pretrained(base), *still, "tokenizer.add_tokens=[<zz>]"), ranks)
        train(config := tiny(name, *pretrained(base), *still, untie), ranks)
        torch.testing.assert_close(load_strictly(config.run.dir / "final").lm_head.weight, head)


@pytest.mark.parametrize(
    "setting", ["model.overrides.max_position_embeddings=512", "train.stages=[{start: 2, seq_len: 48}]"]
)
def test_another_context_needs_a_merge_only_under_a_rope_that_reads_it(tiny, tmp_path, setting):
    edit_config(base := save_base(tmp_path / "base"), max_position_embeddings=24)
    train(tiny("plain", *pretrained(base), *LORA, setting, "train.duration=3"))
    edit_config(base, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    with pytest.raises(UserError, match="An adapter has no place for"):
        train(tiny("run", *pretrained(base), *LORA, setting))


def test_a_branch_adds_tokens_after_its_parents_sentinels(tiny, tmp_path):
    settings = *pretrained(save_base(tmp_path / "base")), "data.fim={}"
    train(parent := tiny("parent", *settings, "tokenizer.add_tokens=[<a>]", "run.stop_after_step=2"))
    settings += "tokenizer.add_tokens=[<a>, <x>]", f"run.init_from={parent.run.dir}"
    train(tiny("run", *settings, "run.stop_after_step=4"))
    train(config := tiny("run", *settings))
    was, now = (AutoTokenizer.from_pretrained(each.run.dir / "model").get_vocab() for each in (parent, config))
    assert now == was | {"<x>": len(was)}


def test_adapters_on_layers_that_share_a_weight_are_not_merged(tiny, tmp_path):
    settings = *pretrained(family_base("zamba", tmp_path / "base")), *LORA, "train.duration=1"
    with pytest.raises(UserError, match="share a weight"):
        train(tiny("merged", *settings, "model.lora.merge=true"))
    train(config := tiny("run", *settings))
    assert "share a weight" in refusal("export", config.run.dir, "--merge")
