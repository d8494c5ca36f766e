"""A pipeline does all that one process does. `test_layouts.py` has it beside each other axis, on 13 families."""

import pytest
import torch
from layouts import assert_follows, config_of, save_family
from ranks import on_ranks
from runs import At, log_of, metrics, samples, train

from framework import Callback, Trainer, UserError
from framework.distributed.parallel_dims import ParallelDims
from framework.model.kernels.attention import VarlenAttention, attend_through_mask
from framework.model.parallel.cutting import balanced_cuts
from framework.model.parallel.layout import Layout

INTERLEAVED = "parallel={pipeline: 2, interleave: 2}"


def layers_of(config):
    return [{key: value for key, value in row.items() if key.startswith("layers/")} for row in metrics(config)]


def test_tied_weights_experts_muon_stages_samples_and_layer_metrics_follow_one_process(tmp_path):
    """The first stage has no router, and the last stage of the run has fewer micro-batches than there are ranks."""
    save_family(
        "deepseek_v3", tmp_path / "base", num_hidden_layers=4, first_k_dense_replace=3, tie_word_embeddings=True
    )
    common = ["optimizer.name=muon", "optimizer.normuon=true", "train.router_loss_weight=0.1", "log.layers=1"]
    common += ["train.global_batch_size=8", "train.stages=[{start: 2, seq_len: 16, global_batch_size: 2}]"]
    common += ["eval.prompts=[the cat]", "eval.generation.max_new_tokens=4", "model.gradient_checkpointing=0.5"]
    train(alone := config_of(tmp_path, "alone", *common))
    train(split := config_of(tmp_path, "split", *common, INTERLEAVED), 2)
    assert_follows(split, alone)
    assert [each["text"] for each in samples(split)] == [each["text"] for each in samples(alone)] != []
    for row, expected in zip(layers_of(split), layers_of(alone), strict=True):
        assert row == pytest.approx(expected, rel=1e-3) and len(row) > 20


@pytest.mark.parametrize(
    ("family", "changes", "settings"),
    [
        pytest.param("ctrl", {}, [], id="a tied head with a bias", marks=pytest.mark.layouts),
        pytest.param(
            "llama", {}, ["model.lora={}", "tokenizer.add_tokens=[moon]"], id="lora", marks=pytest.mark.layouts
        ),
        pytest.param(
            "llama",
            {},
            ["data.packing=false", "model.chunked_loss=false", "model.freeze=[model.embed*, model.layers.0.*]"],
            id="trimmed rows and a frozen first stage",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_unusual_models_and_rows_follow_one_process(tmp_path, family, changes, settings):
    save_family(family, tmp_path / "base", **changes)
    train(alone := config_of(tmp_path, "alone", *settings))
    train(split := config_of(tmp_path, "split", *settings, "parallel.pipeline=2"), 2)
    assert_follows(split, alone)


@pytest.mark.slow
def test_a_stage_holds_only_its_own_weights_and_one_stages_failing_kernel_is_dropped_by_all(tmp_path):
    save_family("llama", tmp_path / "base", num_hidden_layers=4, tie_word_embeddings=False)
    config = config_of(tmp_path, "run", "parallel={pipeline: 2, interleave: 1}", "train.duration=1")

    def work():
        def attend(query, *rest):
            if len(query[0, 0]) < 100 and torch.distributed.get_rank() == 1:  # Its trial on plain tensors passes.
                raise RuntimeError("no kernel for this head")
            return attend_through_mask(query, *rest)

        VarlenAttention.devices, held = {"cpu"}, {}
        VarlenAttention.__init__.__defaults__ = (attend,)
        note = At(1, lambda run: held.update({name: len(values) for name, values in run.weights().items()}))
        Trainer(config, callbacks=[note]).train()
        return {name.removeprefix("model.").split(".self")[0] for name in held if held[name] and "mlp" not in name}

    first, last = ({name for name in names if "layernorm" not in name} for names in on_ranks(2, work))
    assert first == {"embed_tokens.weight", "layers.0", "layers.1", "norm.weight"}
    assert last == {"layers.2", "layers.3", "norm.weight", "lm_head.weight"}
    assert "slower without the variable-length attention" in log_of(config)


@pytest.mark.layouts
def test_a_block_that_three_of_four_stages_share_is_summed_over_those(tmp_path):
    save_family("zamba", tmp_path / "base", num_hidden_layers=8)
    train(alone := config_of(tmp_path, "alone", "train.duration=1"))
    train(split := config_of(tmp_path, "split", "train.duration=1", "parallel={pipeline: 4, interleave: 1}"), 4)
    assert_follows(split, alone)


class Inspecting(Callback):
    """Shrinks every weight, and then asks for the hidden states and their gradient."""

    def on_step(self, run):
        with torch.no_grad():
            for number, parameter in enumerate(run.model.parameters()):
                (parameter if number % 2 else parameter.data).mul_(0.9)

    def on_end(self, run):
        output = run.model(torch.arange(8)[None], output_hidden_states=True)
        self.found = [state.norm().item() for state in output.hidden_states]
        try:
            self.found.append(torch.autograd.grad(output.logits[0, -1, 3], output.hidden_states[0])[0].norm().item())
        except UserError as error:
            self.found.append(str(error))


@pytest.mark.slow
def test_a_callback_edits_weights_and_sees_all_states_and_gets_a_true_gradient_or_none(tmp_path):
    save_family("llama", tmp_path / "base", num_hidden_layers=4)

    def inspected(name, *layout):
        Trainer(config_of(tmp_path, name, "train.duration=2", *layout), callbacks=[seen := Inspecting()]).train()
        return seen.found

    expected, layouts = inspected("alone"), {"cut": "parallel.pipeline=2", "split": "parallel.tensor=2"}
    for cut, split in on_ranks(2, lambda: [inspected(*each) for each in layouts.items()]):
        assert cut[:-1] == pytest.approx(expected[:-1], rel=1e-4) and "only in the trainer's own steps" in cut[-1]
        assert split == pytest.approx(expected, rel=1e-4)


def test_the_cuts_make_up_for_the_head_and_for_dearer_blocks():
    assert balanced_cuts([1] * 32, 0, 4) == (8, 8, 8, 8)
    assert balanced_cuts([1] * 32, 4, 4) == (9, 9, 9, 5)
    assert balanced_cuts([3, 3, 1, 1, 1, 1, 1], 1, 2) == (2, 5)
    assert balanced_cuts([1] * 4, 100, 4) == (1, 1, 1, 1)
    assert Layout(ParallelDims(4, pipeline=4), cuts=(1,) * 8).bubble(12) == 1 / 8
