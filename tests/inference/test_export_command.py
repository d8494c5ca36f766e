import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from commands import Bigram, figures, pretrain, refusal
from runs import ZERO3, metrics, train
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

IDS = torch.arange(1, 13)[None]


def exported(*arguments):
    return Path(pretrain("export", *arguments).strip())


def saved_weights(run, step):
    """Straight from a one-rank checkpoint's file, flat."""
    tensors = load_file(run / f"checkpoints/step-{step:08d}/rank-00000.safetensors")
    return {key.removeprefix("weight/"): tensor for key, tensor in tensors.items() if key.startswith("weight/")}


def loaded_weights(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return {name: p.detach().flatten() for name, p in model.named_parameters()}


def test_any_checkpoint_is_exported_in_shards_at_a_chosen_precision(copy_of):
    run = copy_of("plain")
    folder = exported(run / "checkpoints/step-00000020", "--precision=bf16", "--shard-size=7KB")
    assert folder == run / "exports/step-00000020-bf16"
    shards = [sum(tensor.nbytes for tensor in load_file(file).values()) for file in folder.glob("*.safetensors")]
    assert len(shards) > 1 and max(shards) <= 7000
    expected = {name: tensor.bfloat16() for name, tensor in saved_weights(run, 20).items()}
    torch.testing.assert_close(loaded_weights(folder), expected, rtol=0, atol=0)
    assert AutoTokenizer.from_pretrained(folder).eos_token == "<|endoftext|>"


def test_checkpoints_are_averaged(copy_of, tmp_path):
    run = copy_of("plain")
    for steps, folder in {
        (16, 20, 24): exported(run, "--average=3"),
        (16, 24): exported(run, run / "checkpoints/step-00000016", "--out", tmp_path / "new/folder"),
    }.items():
        weights = [saved_weights(run, step) for step in steps]
        expected = {name: torch.stack([each[name] for each in weights]).mean(0) for name in weights[0]}
        torch.testing.assert_close(loaded_weights(folder), expected, rtol=1e-6, atol=1e-7)
        origin = json.loads((folder / "training.json").read_text())
        assert (origin["step"], len(origin["checkpoints"])) == (24, len(steps))


def test_a_zero3_checkpoint_of_experts_is_exported_without_its_corpus(tiny, corpus, tmp_path):
    experts = ("model.config.model_type=mixtral", "model.config.num_local_experts=3", "run.stop_after_step=4")
    experts += ("model.config.hidden_size=16", "model.config.intermediate_size=24")
    config = tiny("run", ZERO3, *experts, f"data.sources.0.path={shutil.copy(corpus, tmp_path)}")
    expected = train(config, ranks=2)[-1]["eval/loss"]
    (tmp_path / corpus.name).unlink()
    folder = exported(config.run.dir, "--shard-size=1KB")
    assert loaded_weights(folder)
    assert figures("eval", folder, f"data.sources.0.path={corpus}")["eval/loss"] == pytest.approx(expected, rel=1e-5)


def test_an_adapter_is_exported_as_it_is_or_merged(trained, copy_of):
    run, base = copy_of("lora"), AutoModelForCausalLM.from_pretrained(trained("lora").model.pretrained)
    untrained = base(IDS).logits
    merged = AutoModelForCausalLM.from_pretrained(folder := exported(run, "--merge"))
    base.resize_token_embeddings(merged.config.vocab_size, mean_resizing=False)
    adapted = peft.PeftModel.from_pretrained(base, exported(run))
    torch.testing.assert_close(merged(IDS).logits, adapted(IDS).logits, rtol=0, atol=1e-5)
    assert not torch.allclose(merged(IDS).logits[..., :-1], untrained, atol=1e-2)
    assert figures("eval", folder)["eval/loss"] == pytest.approx(metrics(trained("lora"))[-1]["eval/loss"], rel=1e-5)


def test_a_factorys_module_is_exported_as_its_state_dict(copy_of):
    run = copy_of("module")
    state = load_file(exported(run) / "model.safetensors")
    Bigram(len(state["head.bias"]), 12).load_state_dict(state)
    torch.testing.assert_close({name: t.flatten() for name, t in state.items()}, saved_weights(run, 8), rtol=0, atol=0)


def test_nothing_is_overwritten(copy_of, tmp_path):
    run = copy_of("plain")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("mine")
    for place in (tmp_path / "mine", tmp_path / "mine/notes.txt", run / "final", run):
        assert "is left as it is" in refusal("export", run, "--out", place)
    assert (tmp_path / "mine/notes.txt").read_text() == "mine"
    exported(run)
    assert "--out" in refusal("export", run)


def test_mistakes_are_named(trained, tmp_path):
    run, out = trained("plain").run.dir, f"--out={tmp_path / 'out'}"
    assert "has only 3" in refusal("export", run, "--average=4", out)
    assert "Cannot average" in refusal("export", run, trained("module").run.dir, out)
    assert "no model.lora" in refusal("export", run, "--merge", out)
    assert "--shard-size" in refusal("export", run, "--shard-size=5", out)
    assert "neither a checkpoint nor a run" in refusal("export", tmp_path, out)
    assert not (tmp_path / "out").exists()
