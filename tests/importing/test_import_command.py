"""`pretrain import`, on checkpoints that the Trainer, Accelerate and DeepSpeed have really written."""

import errno
import json
import shutil
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from commands import call, figures, pretrain, refusal
from other_trainers import (
    AT,
    with_accelerate,
    with_accelerate_on_zero,
    with_deepspeed,
    with_trainer,
    with_trainer_on_zero,
)
from ranks import on_ranks
from runs import TINY, ZERO3, log_of, released_keys, saved_tensors, train, weights
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from framework import load_config
from framework.checkpoint.manifest import Checkpoint
from framework.export.provenance import provenance_of
from framework.importing import conversion, foreign
from framework.inference.model_card import model_card
from framework.system.run_folder import RunFolder

STEPS = 6
SAME_RECIPE = (f"train.duration={STEPS}", "schedule={name: constant, warmup: 0}", "data.isolate_documents=false")
matrix = partial(pytest.param, marks=pytest.mark.matrix)


class Switch:
    """A user's model, tokenizer and batches, and the config with which they go on."""

    def __init__(self, folder, corpus, model_folder):
        self.folder, self.model_folder = folder, model_folder
        self.arguments = [TINY, f"run.dir={folder / 'run'}", f"data.sources.0.path={corpus}", *SAME_RECIPE]
        self.arguments += [f"model.config={model_folder}", f"tokenizer.pretrained={model_folder}"]

    def model(self):
        torch.manual_seed(1)
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(self.model_folder))

    def batches(self):
        steps = (figures("inspect", *self.arguments, f"--step={step}") for step in range(1, STEPS + 1))
        return [{key: torch.tensor(batch[key]) for key in ("input_ids", "labels")} for batch in steps]

    def config(self, *overrides):
        return load_config(TINY, [*self.arguments[1:], *overrides])

    def saved_by(self, trainer, *, ranks=1, model=None, **options):
        work = partial(trainer, model or self.model(), self.batches(), self.folder / "theirs", **options)
        return on_ranks(ranks, work)[0]

    def of_family(self, **settings):
        tokenizer = AutoTokenizer.from_pretrained(self.model_folder)
        ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
        for part in (tokenizer, AutoConfig.for_model(**settings, **ids)):
            part.save_pretrained(self.folder / "family")
        return Switch(self.folder, self.config().data.sources[0].path, self.folder / "family")


@pytest.fixture
def switch(tmp_path, corpus, trained):
    return Switch(tmp_path, corpus, trained("plain").run.dir / "model")


@pytest.fixture(scope="module")
def _of_trainer(tmp_path_factory, corpus, trained):
    own = Switch(tmp_path_factory.mktemp("trainer"), corpus, trained("plain").run.dir / "model")
    return own.saved_by(with_trainer, tokenizer=AutoTokenizer.from_pretrained(own.model_folder))[0]


@pytest.fixture
def of_trainer(_of_trainer, tmp_path):
    return shutil.copytree(_of_trainer, tmp_path / "checkpoint-3")


def assert_takes_their_steps(config, ranks, theirs, bf16):
    """The distance from their weights, as a share of how far the steps after the import moved them."""
    before = weights(config)
    assert [row["step"] for row in train(config, ranks)] == list(range(AT + 1, STEPS + 1))
    after = weights(config)
    moved, off = (
        torch.cat([(theirs[name] - ours[name]).flatten() for name in theirs]).norm() for ours in (before, after)
    )
    assert off / moved < (0.03 if bf16 else 1e-4)


@pytest.mark.parametrize(
    ("trainer", "bf16", "ranks", "layout"),
    [
        (with_trainer, False, 2, ZERO3),
        matrix(with_trainer, True, 2, "train.deepspeed=zero1"),
        matrix(with_accelerate, False, 3, "parallel.fsdp=true"),
        (with_accelerate, True, 2, "train.micro_batch_size=1"),
    ],
)
def test_the_next_steps_are_those_of_the_trainer_and_of_accelerate(switch, trainer, bf16, ranks, layout):
    folder, theirs = switch.saved_by(trainer, bf16=bf16)
    settings = (layout, f"train.precision={'bf16' if bf16 else 'fp32'}")
    status, out, err = call(["import", folder, *switch.arguments, *settings])
    assert (status, out.strip()) == (0, str(switch.folder / "run/checkpoints/step-00000003")), err
    assert "warning" not in err
    assert "at step 4 would have been 3.000e-03, and is 3.000e-03" in err
    assert "The order of the data" in err
    assert_takes_their_steps(switch.config(*settings), ranks, theirs, bf16)


@pytest.mark.parametrize(
    ("stage", "bf16", "ranks", "options"),
    [
        matrix(1, False, 2, {}),
        (1, True, 2, {"data_types": {"grad_accum_dtype": "fp32"}}),
        matrix(1, True, 2, {}),
        (2, False, 2, {"zero": {"parameter_alignment": True}}),
        matrix(2, False, 3, {}),
        matrix(2, True, 2, {}),
        matrix(3, False, 2, {}),
        matrix(3, False, 3, {"zero": {"sub_group_size": 500}}),
        (3, True, 2, {"zero": {"sub_group_size": 500}}),
    ],
)
def test_the_next_steps_are_those_of_deepspeed(switch, stage, bf16, ranks, options):
    folder, theirs, saved = switch.saved_by(with_deepspeed, ranks=ranks, stage=stage, bf16=bf16, **options)
    config = switch.config(precision := f"train.precision={'bf16' if bf16 else 'fp32'}")
    pretrain("import", folder, *switch.arguments, precision)
    torch.testing.assert_close(saved_tensors(config.run.dir), saved, rtol=0, atol=0)
    assert "differs" not in log_of(config)
    assert_takes_their_steps(config, 1, theirs, bf16)


@pytest.mark.parametrize(("stage", "zero"), [matrix(2, {"round_robin_gradients": True}), (3, {})])
def test_deepspeeds_frozen_weights_and_shuffled_partitions_arrive(switch, stage, zero):
    model, frozen = switch.model(), "model.layers.0.mlp.up_proj.weight"
    first = model.get_parameter(frozen).requires_grad_(False).detach().clone()
    folder, *_ = switch.saved_by(with_deepspeed, ranks=2, model=model, stage=stage, zero=zero)
    pretrain("import", folder / "global_step3", *switch.arguments, f"model.freeze=[{frozen}]")
    assert torch.equal(weights(switch.config())[frozen], first)
    theirs = switch.saved_by(with_accelerate, model=model)[1]
    assert_takes_their_steps(switch.config(f"model.freeze=[{frozen}]"), 1, theirs, bf16=False)
    max(folder.glob("*/*optim_states.pt")).unlink()
    assert "2 ranks wrote" in refusal("import", folder, *switch.arguments, f"run.dir={switch.folder / 'other'}")


@pytest.mark.slow
@pytest.mark.parametrize("trainer", [with_trainer_on_zero, with_accelerate_on_zero])
def test_zero_inside_the_trainer_and_inside_accelerate_is_found(switch, trainer):
    folder = switch.saved_by(trainer, ranks=2)
    pretrain("import", folder, *switch.arguments)
    assert "ZeRO-1 or 2 on 2 ranks" in log_of(switch.config())
    assert "WARNING" not in log_of(switch.config())
    assert_takes_their_steps(switch.config(), 1, switch.saved_by(with_accelerate)[1], bf16=False)
    max(folder.glob("*/*model_states.pt")).unlink()
    assert "mp_rank_00_model_states.pt" in refusal("import", folder, *switch.arguments, f"run.dir={folder / 'run'}")


@pytest.mark.slow
def test_experts_that_save_pretrained_stores_apart_are_joined(switch):
    sizes = {"hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
    switch = switch.of_family(
        model_type="mixtral", num_key_value_heads=1, num_local_experts=3, router_aux_loss_coef=0.0, **sizes
    )
    folder, theirs = switch.saved_by(with_trainer)
    assert any(".experts.2.w1." in name for name in load_file(folder / "model.safetensors"))
    pretrain("import", folder, *switch.arguments)
    assert "WARNING" not in log_of(switch.config())
    assert_takes_their_steps(switch.config(), 1, theirs, bf16=False)


def biases_apart(model):
    """As transformers' example scripts do. GPT-2's norms and their biases then have one shape, and different groups."""
    return [
        {"params": [each for name, each in model.named_parameters() if ("bias" in name) == kind], "weight_decay": 0.0}
        for kind in (False, True)
    ]


def odd_groups(model, named=False):
    members = [(name, each) if named else each for name, each in model.named_parameters()]
    return [{"params": members[:4], "weight_decay": 0.0}, {"params": members[4:], "weight_decay": 0.0}]


@pytest.mark.parametrize("groups", [biases_apart, partial(odd_groups, named=True)])
def test_moments_find_their_parameters_in_a_users_own_groups(switch, groups):
    switch = switch.of_family(
        model_type="gpt2", n_embd=12, n_layer=2, n_head=2, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0
    )
    folder, theirs = switch.saved_by(with_accelerate, groups=groups, safe_serialization=False)
    pretrain("import", folder, *switch.arguments, "optimizer.weight_decay=0")
    theirs = {name: each for name, each in theirs.items() if "c_attn.bias" not in name}  # A key's bias has no gradient.
    assert_takes_their_steps(switch.config("optimizer.weight_decay=0"), 1, theirs, bf16=False)


def test_groups_that_the_shapes_do_not_tell_apart_are_refused(switch):
    def outputs_apart(model):
        pairs = list(model.named_parameters())
        return [{"params": [each for name, each in pairs if ("q_proj" in name) == kind]} for kind in (False, True)]

    switch = switch.of_family(
        model_type="llama", hidden_size=8, intermediate_size=9, num_hidden_layers=1, num_attention_heads=2
    )
    folder, _ = switch.saved_by(with_accelerate, groups=outputs_apart)
    assert "The shapes do not tell" in refusal("import", folder, *switch.arguments)


def test_each_difference_from_the_old_run_is_named(switch, of_trainer):
    changes = ["optimizer={lr: 1e-3, betas: [0.8, 0.95], weight_decay: 0.2}", "train.duration=9"]
    status, _, err = call(["import", of_trainer, *switch.arguments, *changes, "model.overrides.rope_theta=500"])
    assert status == 0
    for text in (
        "The learning rate at step 4 would have been 3.000e-03, and is 1.000e-03",
        "optimizer.betas was [0.9, 0.95], and is [0.8, 0.95]",
        "train.duration was 6, and is 9",
        "15 weights, such as model.embed_tokens.weight, was 0.1, and is 0.2",
        "the model's rope_parameters.rope_theta was 10000.0, and is 500",
    ):
        assert text in err


def test_an_imported_run_serves_every_command_before_it_trains(switch, of_trainer, monkeypatch):
    monkeypatch.setattr(conversion, "_FILE_BYTES", 9000)
    monkeypatch.setattr(foreign, "CHUNK_VALUES", 100)
    pretrain("import", of_trainer, *switch.arguments, "parallel.tensor=3", "train.precision=bf16")
    folder = switch.folder / "run"
    assert len(list(folder.glob("checkpoints/*/*.safetensors"))) > 5
    assert "is intact" in pretrain("verify", folder)
    assert {"state": "stopped", "step": 3, "total_steps": 6}.items() <= figures("status", folder).items()
    exported = Path(pretrain("export", folder, "--precision=fp32").strip())
    torch.testing.assert_close(
        *(load_file(each / "model.safetensors") for each in (exported, of_trainer)), rtol=0, atol=0
    )
    assert json.loads((exported / "training.json").read_text())["tokens"] == 3 * 6 * 24
    assert f"from {of_trainer}" in Path(pretrain("report", folder).strip()).read_text()
    assert json.loads((folder / "events.jsonl").read_text()).keys() == released_keys("an import, events.jsonl")
    train(switch.config())
    assert "has trained already" in refusal("import", of_trainer, *switch.arguments)
    assert figures("replay", folder, "--step=4")["matches"]
    assert "was imported at step 3" in refusal("replay", folder, "--step=3")
    card = model_card(
        "a/b", Checkpoint.find(folder), provenance_of(folder / "final"), RunFolder(folder), {}, is_adapter=False
    )
    assert "Another trainer took the first 3 of those steps" in card


def test_a_config_is_corrected_by_importing_again(switch, of_trainer):
    status, _, err = call(["import", of_trainer, *switch.arguments, "train.global_batch_size=4"])
    assert (status, "Check that a step had 4 sequences of 24 tokens" in err) == (0, True)
    assert "Run `pretrain import` again" in refusal("run", *switch.arguments)
    pretrain("import", of_trainer, *switch.arguments)
    assert train(switch.config())[-1]["train/tokens"] == 6 * 6 * 24


@pytest.mark.slow
def test_a_schedule_that_is_one_step_behind_is_the_same_curve(switch):
    folder, _ = switch.saved_by(with_trainer, lr_scheduler_type="linear")
    _, _, err = call(["import", folder, *switch.arguments, "schedule={name: linear, warmup: 0, min_lr_ratio: 0}"])
    assert "would have been 1.500e-03, and is 1.000e-03. That is the same curve" in err
    assert "warning" not in err


def test_a_run_whose_data_is_passed_in_python_is_imported(switch, of_trainer):
    pretrain("import", of_trainer, *switch.arguments, "data.sources=[]")
    rows = [{"input_ids": [1 + row % 7] * 9} for row in range(40)]
    assert [row["step"] for row in train(switch.config("data.sources=[]"), train_data=rows)] == [4, 5, 6]


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("file", ["optimizer.pt", "pytorch_model.bin"])
@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_that_names_another_class_is_refused_and_not_run(switch, of_trainer, tmp_path, file, zipped):
    torch.save(load_file(of_trainer / "model.safetensors"), of_trainer / "pytorch_model.bin")
    (of_trainer / "model.safetensors").unlink()
    content = torch.load(of_trainer / file) | {"extra": Planted(tmp_path / "ran")}
    torch.save(content, of_trainer / file, _use_new_zipfile_serialization=zipped)
    with torch.serialization.safe_globals([Path.touch, type(tmp_path), getattr]):  # As a library might.
        message = refusal("import", of_trainer, *switch.arguments)
    assert ("is refused, because it names" if zipped else "zip format") in message
    assert not (tmp_path / "ran").exists()
    assert not (tmp_path / "run/checkpoints").exists()
    torch.load(of_trainer / file, weights_only=False)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.overrides.intermediate_size=40", "No parameter has the shape [18, 37]"),
        (
            "model.overrides.tie_word_embeddings=false",
            "has moments for 20 parameters, but the config's model trains 21",
        ),
        ("tokenizer={train: {kind: bpe, vocab_size: 260}}", "gives other ids"),
        ("optimizer.name=muon", "set optimizer.name=adamw"),
        ("train.duration=2", "train.duration ends at step 2"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(switch, of_trainer, override, message):
    assert message in refusal("import", of_trainer, *switch.arguments, override)
    assert not (switch.folder / "run/checkpoints").exists()


def test_a_folder_that_cannot_be_imported_is_told_what_to_do(switch, of_trainer):
    def message(folder=of_trainer):
        return refusal("import", folder, *switch.arguments)

    assert f"such as {of_trainer}" in message(of_trainer.parent)
    (weights_file := of_trainer / "model.safetensors").write_bytes(weights_file.read_bytes()[:-9])
    assert "model.safetensors is cut short" in message()
    assert not list(switch.folder.glob("run/checkpoints/*"))
    content = bytearray((file := of_trainer / "optimizer.pt").read_bytes())
    content[content.index(torch.load(file)["state"][0]["exp_avg"].numpy().tobytes()) + 9] ^= 1
    file.write_bytes(content)
    assert "Bad CRC-32" in message()
    file.write_bytes(content[:5000])
    assert "it is cut short" in message()
    (weight := torch.ones(1, requires_grad=True)).sum().backward()
    for optimizer in (torch.optim.SGD([weight], momentum=0.9), torch.optim.RAdam([weight])):
        optimizer.step()
        torch.save(optimizer.state_dict(), file)
        assert "is not of Adam or AdamW" in message()
    file.unlink()
    assert "name their folder in model.pretrained" in message()


@pytest.mark.slow
def test_memory_does_not_grow_with_the_checkpoint(switch):
    def peak_of(folder, arguments):
        def work():
            Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
            start = psutil.Process().memory_info().rss
            pretrain("import", folder, *arguments)
            return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) - start

        return on_ranks(1, work)[0]

    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4, "num_attention_heads": 8}
    large = switch.of_family(model_type="llama", **sizes)
    folder, _ = on_ranks(
        1, lambda: (with_accelerate(large.model(), large.batches()[:AT], large.folder / "theirs")[0], 0)
    )[0]
    size = sum(file.stat().st_size for file in folder.iterdir())
    assert size > 800e6
    assert peak_of(folder, large.arguments) < size / 3


@pytest.mark.parametrize("fault", ["another length", "another rate", "a full disk"])
def test_an_import_that_fails_leaves_the_one_before(switch, of_trainer, monkeypatch, fault):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    pretrain("import", of_trainer, *switch.arguments)
    before = weights(switch.config()), (switch.folder / "run/config.yaml").read_text()
    if fault == "a full disk":
        monkeypatch.setattr(conversion, "write_manifest", fail)
    changes = {"another length": ["train.duration=2"], "another rate": ["optimizer.lr=0.1", "schedule={warmup: 0}"]}
    assert call(["import", of_trainer, *switch.arguments, "train.z_loss=0.1", *changes.get(fault, [])])[0]
    torch.testing.assert_close(weights(switch.config()), before[0], rtol=0, atol=0)
    assert (switch.folder / "run/config.yaml").read_text() == before[1]


@pytest.mark.parametrize(("key", "value"), [("betas", (0.9, 0.999)), ("weight_decay", 0.3), ("eps", 1e-5)])
def test_a_default_of_ours_never_replaces_a_setting_of_the_old_run(switch, of_trainer, key, value):
    saved = torch.load(of_trainer / "optimizer.pt")
    saved["param_groups"][0][key] = value
    torch.save(saved, of_trainer / "optimizer.pt")
    assert f"the new ones that you want, in: optimizer.{key}" in refusal("import", of_trainer, *switch.arguments)
