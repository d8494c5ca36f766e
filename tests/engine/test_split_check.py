"""A layout that would train wrongly is refused by name, before the model is built."""

import pytest
import torch
from commands import OWN_MODULE, Bigram
from layouts import config_of, save_family
from ranks import on_ranks
from runs import log_of, train
from step_reference import llama
from transformers import AutoModelForCausalLM, LlamaForCausalLM

from framework import Trainer, UserError, load_config
from framework.distributed.group import Group
from framework.model.miniature import miniature
from framework.planning.preflight import check


def test_an_unknown_scan_along_the_row_is_refused_under_sequence_parallelism(tmp_path):
    save_family("minimax", tmp_path / "base")
    with pytest.raises(UserError, match=r"MiniMaxForCausalLM cannot train with parallel\.sequence=2\..* is off by"):
        train(config := config_of(tmp_path, "run", "parallel.sequence=2"), 2)
    assert not (config.run.dir / "checkpoints").exists()


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ("a sum has the gradient of a copy", r"the gradient of model\.\S+ is off"),
        ("the plan does not fit the layers", r"it fails \(RuntimeError"),
    ],
)
def test_a_wrong_plan_is_refused(tmp_path, flaw, message):
    save_family("qwen3", tmp_path / "base")
    config = config_of(tmp_path, "run", "parallel.tensor=2")

    def work():
        from transformers import Qwen3Config

        if "plan" in flaw:
            del Qwen3Config.base_model_tp_plan["layers.*.mlp.up_proj"]
        else:
            summed = Group.sum
            Group.sum = lambda group, values: values + (summed(group, values) - values).detach()
        Trainer(config).train()

    with pytest.raises(UserError, match=rf"Qwen3ForCausalLM cannot train with parallel\.tensor=2\..*{message}"):
        on_ranks(2, work)


def test_what_only_a_long_row_would_show_is_found_too(tmp_path):
    """Llama 4 scales its queries by their place in the input, from the 8,192nd on."""
    save_family("llama4_text", tmp_path / "base", no_rope_layers=[1, 0], attn_temperature_tuning=True)
    with pytest.raises(UserError, match=r"cannot train with parallel\.sequence=2"):
        train(config_of(tmp_path, "run", "parallel.sequence=2"), 2)


LLAMA = "model.config={model_type: llama, hidden_size: 24, num_attention_heads: 12, num_key_value_heads: 2}"
EXPERTS = "model.config={model_type: mixtral, num_local_experts: 6}"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([LLAMA, "parallel.tensor=4"], "parallel.tensor is 4, but LlamaForCausalLM has 2 key-value heads"),
        ([LLAMA, "parallel.sequence=8"], "parallel.sequence is 8, but LlamaForCausalLM has 12 attention heads,"),
        ([LLAMA, "parallel={tensor: 2, sequence: 4}"], "has 6 attention heads on each tensor-parallel rank"),
        ([LLAMA, "parallel.expert=2"], "parallel.expert is 2, but there are none in LlamaForCausalLM"),
        ([EXPERTS, "parallel.expert=4"], "MixtralForCausalLM has 6 experts"),
        (["model.config={model_type: gpt2}", "parallel.tensor=2"], "no plan for the blocks of GPT2LMHeadModel"),
        (["model.config={model_type: opt, layerdrop: 0.1}", "parallel.fsdp=true"], "fsdp is true, but under LayerDrop"),
        (["model.config={model_type: rwkv}", "parallel.sequence=2"], "RwkvForCausalLM has no attention"),
        (["model.config={model_type: bloom}", "parallel.sequence=2"], "BloomForCausalLM has no attention that takes"),
        ([*OWN_MODULE, "parallel.sequence=2"], "only a transformers model can be split"),
        (["parallel={tensor: 3, sequence: 2}"], "sequence is 2 and parallel.tensor is 3, which needs a multiple of 6"),
        (["parallel.replicate=3"], "parallel.replicate is 3, which needs a multiple of 3 ranks, but the job has 8"),
        (["parallel.sequence=2", "train.global_batch_size=6"], "which 4 groups of 2 ranks cannot share evenly"),
        (["parallel.sequence=16"], "parallel.sequence is 16, which must divide data.seq_len"),
        (["parallel.tensor=2", "train.deepspeed=zero3"], "parallel asks for FSDP2, and train.deepspeed for ZeRO"),
        (["parallel.pipeline=3"], "parallel.pipeline is 3, which needs a multiple of 3 ranks"),
        (["parallel.pipeline=4"], "parallel.pipeline is 4, but the model has only 2 blocks"),
        (["parallel={pipeline: 2, interleave: 2}"], "and parallel.interleave is 2, but the model has only 2 blocks"),
        (
            ["parallel={pipeline: 2, interleave: 2}", "model.config.num_hidden_layers=4", "train.global_batch_size=20"],
            "parallel.interleave is 2, which needs a step's micro-batches in rounds",
        ),
        (["parallel.interleave=2"], "interleave needs a pipeline"),
        (["parallel.pipeline=2", "train.loss=mine.py:loss"], "train.loss needs the whole model's outputs"),
        ([*OWN_MODULE, "parallel.pipeline=2"], "only a transformers model can be split"),
        (["parallel.fsdp=true", "model.cuda_graphs=true"], "model.cuda_graphs cannot record"),
        (["parallel.fsdp=true", "log.wandb.watch=1"], "log.wandb.watch cannot see"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_on_the_login_node(tiny, overrides, message):
    with pytest.raises(UserError, match=message):
        check(tiny("run", "train.global_batch_size=8", *overrides), nodes=2, ranks_per_node=4)


def test_a_loss_of_the_models_own_is_refused_with_split_rows(tmp_path):
    class Penalised(LlamaForCausalLM):
        def forward(self, **arguments):
            output = super().forward(**arguments)
            output.loss = output.loss if output.loss is None else output.loss + output.logits.square().mean()
            return output

    base, config = save_family("llama", tmp_path / "base"), config_of(tmp_path, "run", "parallel.sequence=2")
    with pytest.raises(UserError, match="computes a loss of its own, which needs whole rows"):
        on_ranks(2, lambda: Trainer(config, model=Penalised.from_pretrained(base)).train())


def test_a_class_that_cannot_be_shrunk_is_only_sharded_and_with_a_warning(tmp_path):
    class Particular(LlamaForCausalLM):
        def __init__(self, config, extra):
            super().__init__(config)

    base, config = save_family("llama", tmp_path / "base"), config_of(tmp_path, "run", "parallel.fsdp=true")
    on_ranks(2, lambda: Trainer(config, model=Particular.from_pretrained(base, extra=1)).train())
    assert "not checked, because a small Particular cannot be built" in log_of(config)
    split = config_of(tmp_path, "split", "parallel.tensor=2")
    with pytest.raises(UserError, match=r"a small Particular cannot be built to check parallel\.tensor=2"):
        on_ranks(2, lambda: Trainer(split, model=Particular.from_pretrained(base, extra=1)).train())


def test_blocks_that_share_their_keys_are_refused_in_a_pipeline(tmp_path):
    kinds = ["sliding_attention", "full_attention"] * 2
    save_family("gemma4_text", tmp_path / "base", num_hidden_layers=4, num_kv_shared_layers=2, layer_types=kinds)
    with pytest.raises(UserError, match="cannot be cut, since its blocks pass each other more than the hidden states"):
        check(config_of(tmp_path, "run", "parallel.pipeline=2"), nodes=1, ranks_per_node=2)


def test_a_module_that_calls_into_its_blocks_is_told_why_fsdp_fails(tiny):
    class Reaching(Bigram):
        def __init__(self):
            super().__init__(30, 4)
            self.blocks = torch.nn.ModuleList([torch.nn.Sequential(torch.nn.Linear(4, 4))])

        def forward(self, ids):
            return self.head(self.blocks[0][0](self.embedding(ids)))

    with pytest.raises(UserError, match="only while that block is called"):
        train(tiny("run", "parallel.fsdp=true"), model=Reaching())


def test_the_miniature_computes_in_fp32_whatever_attention_the_model_has():
    model = llama()
    model.config._attn_implementation = "flash_attention_2"
    assert miniature(model, None, seq_len=24, tensor=1, narrow=True, seed=0).config._attn_implementation == "sdpa"


def test_the_miniature_of_the_70b_recipe_is_small_and_has_its_heads():
    from framework.model.building.architecture import read_architecture

    with torch.device("meta"):
        full = AutoModelForCausalLM.from_config(read_architecture(load_config("llama-70b").model))
    small = miniature(full, None, seq_len=24, tensor=8, narrow=True, seed=0)
    assert full.num_parameters() > 70e9 and small.num_parameters() < 50e6
    assert (small.config.num_attention_heads, small.config.num_key_value_heads) == (64, 8)
