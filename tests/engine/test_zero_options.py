"""Each option of DeepSpeed's JSON is tested, harmless, or refused, and what is saved is what trains."""

import json

import pytest
import torch
from commands import pretrain, refusal
from ranks import on_ranks
from runs import TINY, assert_close, log_of, tiny_config, train, weights
from safetensors.torch import load_file

from framework import RunError, Trainer, UserError
from framework.engine import zero_options

SHORT = ("train.duration=3", "train.micro_batch_size=1", "eval.max_tokens=24")
OFFLOAD = {"offload_optimizer": {"device": "cpu", "ratio": 1.0}}
TIGHT = {"stage3_param_persistence_threshold": 0, "stage3_max_live_parameters": 0, "stage3_max_reuse_distance": 0}
# The stages, and the options that differ from DeepSpeed's defaults.
OPTIONS = {
    "round robin": ((2, 1), {"round_robin_gradients": True}),
    "round robin, offloaded": ((2,), {"round_robin_gradients": True, **OFFLOAD}),
    "round robin, aligned": ((2,), {"round_robin_gradients": True, "parameter_alignment": True}),
    "aligned": ((2, 1), {"parameter_alignment": True}),
    "the older offload": ((2, 1), {"cpu_offload": True, "cpu_offload_use_pin_memory": False}),
    "the older offload of weights": (
        (3,),
        {"cpu_offload": True, "cpu_offload_param": True, "offload_param": {"device": "cpu"}},
    ),
    "scattered gradients": ((2, 1, 3), {"contiguous_gradients": False}),
    "all-reduce": ((2, 1, 3), {"reduce_scatter": False}),
    "a reduce for each rank": ((2, 1), {"use_multi_rank_bucket_allreduce": False}),
    "broadcasts": ((2, 1), {"allgather_partitions": False}),
    "small buckets": ((2, 1, 3), {"reduce_bucket_size": 100, "allgather_bucket_size": 100, "overlap_comm": True}),
    "retained gradients": ((2, 3), {"retain_gpu_grad_partition_until_step": True, **OFFLOAD}),
    "sub-groups": ((3,), {"sub_group_size": 500, "stage3_prefetch_bucket_size": 0, **TIGHT}),
    "unprefixed": (
        (3,),
        {"prefetch_bucket_size": 9, "param_persistence_threshold": 50, "model_persistence_threshold": 99},
    ),
    "fetch by all-reduce": ((3,), {"stage3_use_all_reduce_for_fetch_params": True, **TIGHT}),
    "fetch in turn": ((3,), {"stage3_allgather_sequential": True, **TIGHT}),
    "plain linear layers": ((3,), {"memory_efficient_linear": False, "enable_sanity_checks": True, **TIGHT}),
}
TOP_LEVEL = {"disable_python_gc": True, "communication_data_type": "fp32", "data_types": {"grad_accum_dtype": "fp32"}}
TOP_LEVEL |= {"bf16": {"immediate_grad_update": True}, "wall_clock_breakdown": True, "steps_per_print": 2}
SAMPLE = [("round robin", 2), ("the older offload", 2)]
CASES = [
    pytest.param(name, stage, marks=pytest.mark.slow if (name, stage) in SAMPLE else pytest.mark.matrix)
    for name, (stages, _) in OPTIONS.items()
    for stage in stages
]


def deepspeed(folder, stage=2, zero=None, **others):
    (folder / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": stage, **(zero or {})}, **others}))
    return f"train.deepspeed={folder / 'ds.json'}"


@pytest.fixture(scope="module")
def plain(tmp_path_factory, corpus):
    config = tiny_config(tmp_path_factory.mktemp("plain") / "run", corpus, *SHORT)
    return train(config), weights(config)


@pytest.mark.parametrize(("name", "stage"), CASES)
def test_a_run_its_resume_and_its_export_equal_those_of_one_process(tiny, tmp_path, plain, name, stage):
    option = deepspeed(tmp_path, stage, OPTIONS[name][1], **TOP_LEVEL)
    train(tiny("run", *SHORT, option, "run.stop_after_step=1"), 2)
    train(tiny("run", *SHORT, option, "run.stop_after_step=2"), 3)
    assert_close(train(config := tiny("run", *SHORT, option), 2), plain[0])
    torch.testing.assert_close(load_file(config.run.dir / "final/model.safetensors"), plain[1], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "extra", ["optimizer.name=muon", pytest.param("train.precision=bf16", marks=pytest.mark.matrix)]
)
def test_round_robin_changes_nothing_under_muon_or_in_bf16(tiny, tmp_path, extra):
    train(ordered := tiny("ordered", *SHORT, extra, "train.deepspeed=zero2"), 2)
    train(mixed := tiny("mixed", *SHORT, extra, deepspeed(tmp_path, 2, {"round_robin_gradients": True})), 2)
    torch.testing.assert_close(weights(mixed), weights(ordered), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("stage", "resumed"), [(2, False), (2, True), (3, False)])
def test_a_fragment_that_is_not_its_parameters_slice_ends_the_job_before_it_saves(tiny, stage, resumed):
    config = tiny("run", f"train.deepspeed=zero{stage}")
    if resumed:  # The weights are then zeros until the checkpoint is loaded.
        train(tiny("run", "run.stop_after_step=1"))

    def work():
        from dataclasses import replace

        from framework.engine import zero

        kind = zero.Zero3Engine if stage == 3 else zero.ZeroEngine
        locate = kind._locate

        def swapped(self):
            found = dict(locate(self))
            one, other = (getattr(self.model.model.layers[0].mlp, name).weight for name in ("up_proj", "gate_proj"))
            found[one], found[other] = (
                replace(found[one], start=found[other].start),
                replace(found[other], start=found[one].start),
            )
            return found.items()

        kind._locate = swapped
        Trainer(config).train()

    with pytest.raises(RunError, match=r"DeepSpeed does not keep model\.layers\.0\.mlp\.gate_proj\.weight where"):
        on_ranks(2, work)
    assert len(list(config.run.dir.glob("checkpoints/step-*"))) == resumed


@pytest.mark.parametrize(
    ("zero", "others", "named"),
    [
        ({}, {"bf16": {"bf16_master_weights_and_grads": True}}, "bf16.bf16_master_weights_and_grads"),
        ({}, {"fp16": {"fp16_master_weights_and_grads": True}}, "fp16.fp16_master_weights_and_grads"),
        ({"zero_quantized_gradients": True}, {}, "zero_optimization.zero_quantized_gradients"),
        ({"stage3_module_granularity_threshold": 10**6}, {}, "stage3_module_granularity_threshold"),
        ({"compute_grad_norm": False}, {}, "zero_optimization.compute_grad_norm"),
        ({}, {"gradient_allreduce_op": "sum"}, "gradient_allreduce_op"),
        ({}, {"sequence_parallel_size": 2}, "sequence_parallel_size"),
        ({}, {"compile": {"backend": "eager"}}, "compile.backend"),
        (
            {},
            {"gradient_cliping": 2},
            "cliping is not an option of DeepSpeed. Did you mean 'gradient_clipping'",
        ),
        ({"offload_optimizer": {"devise": "cpu"}}, {}, "offload_optimizer.devise is not an option"),
        ({"overlap_comm": "perhaps"}, {}, "zero_optimization.overlap_comm"),
        ({}, {"communication_data_type": "fp7"}, "communication_data_type"),
        ({}, {"gradient_accumulation_steps": "two"}, "gradient_accumulation_steps must be a whole number"),
        ({}, {"bf16": True}, "bf16 must be a block"),
    ],
)
def test_an_option_is_refused_by_name_by_run_plan_and_submit(tmp_path, corpus, zero, others, named):
    arguments = TINY, f"run.dir={tmp_path / 'run'}", f"data.sources.0.path={corpus}"
    option = deepspeed(tmp_path, 1, zero, **others)
    for command in (["plan"], ["submit", "--dry-run"]):
        message = refusal(*command, *arguments, option)
        assert "ds.json" in message and named in message
    with pytest.raises(UserError, match=named):
        Trainer(tiny_config(tmp_path / "run", corpus, option)).train()


def test_options_that_are_off_or_unused_pass_and_the_unused_are_named(tiny, tmp_path):
    off = {"_comment": "mine", "amp": {"enabled": False}, "prescale_gradients": False, "gradient_predivide_factor": 1.0}
    option = deepspeed(
        tmp_path, 1, {"stage3_gather_16bit_weights_on_model_save": True}, checkpoint={"load_universal": True}, **off
    )
    train(config := tiny("run", "train.duration=1", option))
    assert (
        "no effect in this trainer: zero_optimization.stage3_gather_16bit_weights_on_model_save, checkpoint"
        in log_of(config)
    )


def test_the_older_spelling_of_offload_counts_as_offload(tmp_path, corpus):
    option = deepspeed(tmp_path, 2, {"cpu_offload": True})
    plan = json.loads(pretrain("plan", TINY, f"data.sources.0.path={corpus}", option, "--gpu-type=H100", "--json"))
    assert plan["configured"]["optimizer"] == 0


def test_every_option_in_deepspeeds_schema_has_a_place():
    import inspect
    import re

    from deepspeed.runtime import config, constants
    from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
    from deepspeed.runtime.zero import offload_config
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    class Watched(dict):
        """Notes each top-level key that DeepSpeed looks for."""

        def get(self, key, default=None):
            return asked.add(key) or super().get(key, default)

        def __contains__(self, key):
            return asked.add(key) or super().__contains__(key)

        def keys(self):
            return self

    asked = set()
    config.DeepSpeedConfig(Watched(train_batch_size=1))
    blocks = {
        "zero_optimization": DeepSpeedZeroConfig,
        "zero_optimization.offload_param": offload_config.DeepSpeedZeroOffloadParamConfig,
        "zero_optimization.offload_optimizer": offload_config.DeepSpeedZeroOffloadOptimizerConfig,
        "bf16": DeepSpeedBF16Config,
        "fp16": DeepSpeedFP16Config,
    }
    for block, kind in blocks.items():
        asked |= {f"{block}.{key}" for name, field in kind.model_fields.items() for key in (name, field.alias or name)}
    names = re.findall(r"data_types_params\.get\((\w+)", inspect.getsource(config))
    asked |= {f"data_types.{getattr(constants, name)}" for name in names}
    assert len(asked) > 130
    assert asked - zero_options._KNOWN - zero_options._BLOCKS == set()

    def leaves(tree):
        return {leaf for key, value in tree.items() for leaf in (leaves(value) if isinstance(value, dict) else [key])}

    tried = (
        {"stage", "zero_hpz_partition_size"}
        | leaves(TOP_LEVEL)
        | {leaf for _, tree in OPTIONS.values() for leaf in leaves(tree)}
    )
    claimed = {key.rpartition(".")[2].removeprefix("stage3_") for key in zero_options.TESTED}
    assert not claimed - {leaf.removeprefix("stage3_") for leaf in tried}
