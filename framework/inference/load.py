"""From what the user names, a run, a checkpoint or a Hugging Face model, to a model in this one process."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from torch import nn

from framework.checkpoint.manifest import Checkpoint, checkpoints_in, name_of
from framework.checkpoint.reader import restore_weights
from framework.config import Config
from framework.config.loading import parse_config, read_mapping
from framework.data.stock import Stock
from framework.distributed.environment import Launch
from framework.distributed.world import World
from framework.engine.config import choose_precision
from framework.engine.hardware import DTYPES, Hardware
from framework.engine.matmuls import fast_matmuls
from framework.export.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, base_of_adapter
from framework.export.provenance import data_of, provenance_of
from framework.migration.round_robin import refuse_if_scrambled
from framework.model.building.architecture import has_tokenizer
from framework.model.building.builder import ModelBuilder
from framework.model.building.lora import adapter_key
from framework.model.building.placement import Placement
from framework.model.facts import ModelFacts, ProbeInputs
from framework.model.loss.model_call import ModelCall
from framework.model.loss.model_with_loss import ModelWithLoss
from framework.model.probes import install_kernels, probe_for_evaluation
from framework.model.structure import context_of
from framework.model.tokenizer import build_tokenizer
from framework.plan import Plan
from framework.system import hub
from framework.system.errors import Failure, UserError
from framework.system.files import is_url
from framework.system.remote import locate
from framework.system.run_folder import RunFolder, read_optional_json

BUILDING_KEYS = ("model.factory", "model.factory_args", "model.trust_remote_code", "train.deepspeed")
RUNNING_KEYS = (*BUILDING_KEYS, "model.pretrained", "model.attention", "tokenizer.pretrained", "train.precision")


@dataclass(frozen=True)
class ModelSource:
    files: str
    """The folder or hub id that has the model's config and tokenizer, and without a checkpoint its weights."""
    checkpoint: Checkpoint | None
    config: Config
    """That of its run, or the defaults, with the user's overrides."""
    trained: Config | None
    """That of its run as it was, if it has one."""
    data: dict[str, Any]
    """What `data_of` says of that run. It is empty if nothing is left to tell."""
    overridden: frozenset[str]
    stocks: Mapping[str, Stock]
    """The text that the run has taken from its sources, if a checkpoint is left to tell."""

    @property
    def has_run(self) -> bool:
        return self.trained is not None

    @classmethod
    def find(cls, name: str, overrides: Sequence[str], allowed: Sequence[str]) -> Self:
        """`allowed` are the keys that make a difference to the caller."""
        keys = frozenset(override.partition("=")[0] for override in overrides)
        for key in sorted(keys):
            if not any(f"{key}.".startswith(f"{prefix}.") for prefix in allowed):
                raise UserError(f"'{key}' has no effect on this command, which takes: {', '.join(allowed)}")
        path = Path(name).expanduser()
        if (run := RunFolder(path)).final.is_dir() and not checkpoints_in(run.checkpoints):
            path = run.final
        checkpoint, origin, newest, tree, data = None, None, None, {}, {}
        if is_url(name) or _is_ours(name, path):
            checkpoint = origin = newest = Checkpoint.find(locate(name) if is_url(name) else path)
            path, tree, data = model_folder(checkpoint), copy.deepcopy(checkpoint.manifest.config), data_of(checkpoint)
            hub.pin(checkpoint.manifest.hub)
        elif parent := _run_around(path):
            tree, data = read_mapping(parent.config), provenance_of(path).get("data", {})
            with suppress(Failure):  # The newest knows every source that the run has had.
                newest = Checkpoint.find(parent.path)
                data = data_of(newest) | {key: data[key] for key in data.keys() & {"isolated"}}
                own = Checkpoint.find(parent.checkpoints / name_of(provenance_of(path)["step"]))
                origin = own if own.manifest.checksum in provenance_of(path)["checkpoints"] else None
            hub.pin(read_optional_json(parent.hub_commits))
        trained = parse_config(tree) if tree else None
        if data:
            tree["data"]["isolate_documents"] = data["isolated"]
        tree = _for_inference(tree or {"data": {"isolate_documents": False}}, path, checkpoint)
        config = parse_config(tree, overrides)
        if origin:
            refuse_if_scrambled(origin, config)
        stocks = newest.manifest.identity.stocks if newest else {}
        return cls(str(path) if path.exists() else name, checkpoint, config, trained, data, keys, stocks)


def model_folder(checkpoint: Checkpoint) -> Path:
    folder = checkpoint.run.model
    if not folder.is_dir():
        raise UserError(
            f"{checkpoint.path} needs {folder}, which describes its model. Keep a checkpoint in RUN_DIR/checkpoints/, "
            "and copy RUN_DIR/model/ along with it."
        )
    return folder


def _is_ours(name: str, path: Path) -> bool:
    """Whether to look for a checkpoint. What does not exist is taken for a hub id if it may be one."""
    if not path.exists():
        return name.startswith((".", "/", "~")) or name.count("/") > 1 or ("/" in name and path.parent.is_dir())
    if path.is_file():
        raise UserError(f"{path} is a file. Name the folder of a run, a checkpoint or a model.")
    if (path / "config.json").exists() or (path / ADAPTER_CONFIG).exists():
        return False
    if provenance_of(path):
        raise UserError(f"{path} holds the weights of your own module, but not how to build it. Name the run instead.")
    return True


def _run_around(export: Path) -> RunFolder | None:
    runs = (RunFolder(parent) for parent in export.resolve().parents[:2] if provenance_of(export))
    return next((run for run in runs if run.config.is_file()), None)


def _for_inference(tree: dict[str, Any], folder: Path, checkpoint: Checkpoint | None) -> dict[str, Any]:
    """The run's config, less what belonged to its training or its machine. Only an adapter has `model.pretrained`."""
    trained = tree.get("model", {})
    model = {key: trained[key] for key in ("trust_remote_code", "pad_vocab_to") if key in trained}
    if (folder / ADAPTER_CONFIG).exists():
        model["pretrained"] = base_of_adapter(folder)
        model |= {"overrides": trained.get("overrides", {}), "lora": trained.get("lora") if checkpoint else None}
    elif checkpoint:
        model |= {key: trained[key] for key in ("factory", "factory_args")}
    seed, added = tree.get("run", {}).get("seed", 0), tree.get("tokenizer", {}).get("add_tokens", [])
    stage = checkpoint.stage_index if checkpoint else provenance_of(folder).get("stage")
    stages = tree.get("train", {}).get("stages", [])[: stage or 0]
    for seq_len in filter(None, (each["seq_len"] for each in stages)):
        tree["data"]["seq_len"] = seq_len
    # An export of all weights has its stage's settings in its own config.
    train = {"stages": stages if checkpoint or "pretrained" in model else []}
    kept = {section: tree[section] for section in ("data", "eval") if section in tree}
    return kept | {"model": model, "train": train, "run": {"seed": seed}, "tokenizer": {"add_tokens": added}}


@dataclass(frozen=True)
class LoadedModel:
    module: ModelWithLoss
    tokenizer: Any
    facts: ModelFacts
    world: World
    window: int
    """The length of the rows that it is given."""

    @property
    def call(self) -> ModelCall:
        return self.module.loss_config.call


def tokenizer_of(source: ModelSource, *, required: bool = True) -> Any:
    """None if the run had none, and none is `required`."""
    config = source.config
    if source.checkpoint and not config.tokenizer.pretrained and not has_tokenizer(Path(source.files)):
        if required:
            raise UserError("The run had no tokenizer. Name the one that made its ids: tokenizer.pretrained=NAME")
        return None
    try:
        return build_tokenizer(
            config if config.tokenizer.pretrained else config.changed(model={"pretrained": source.files})
        )
    except UserError as error:
        if config.tokenizer.pretrained or Path(source.files).exists():
            raise
        raise UserError(f"There is no folder {source.files}, so it was taken for a hub id. {error}") from None


def builder_of(source: ModelSource, tokenizer: Any) -> ModelBuilder:
    """The config's last stage is the one that the weights come from."""
    builder = _first_stage_builder(source, tokenizer)
    builder.stages.apply(builder.meta_model, -1)
    return builder


def _first_stage_builder(source: ModelSource, tokenizer: Any) -> ModelBuilder:
    config, folder = source.config, Path(source.files)
    builder = partial(ModelBuilder, saved=source.checkpoint.manifest.tensors if source.checkpoint else ())
    if (folder / ADAPTER_CONFIG).exists() or (config.model.factory and source.checkpoint):
        trained_at = source.checkpoint.config.contexts if source.checkpoint else []
        return builder(config, tokenizer, contexts=trained_at if len(trained_at) > 1 else ())
    if source.overridden & {"model.pretrained", "model.factory"}:
        raise UserError("Here model.pretrained names an adapter's base, and model.factory builds a checkpoint's module")
    if not source.checkpoint:
        return builder(config.changed(model={"pretrained": source.files}), tokenizer)
    if not (folder / "config.json").exists():
        raise UserError(
            "The run trained a module that was passed in Python. Say how to build it: model.factory=file.py:function"
        )
    return builder(config.changed(model={"config": source.files, "pad_vocab_to": 1}), None)


def _refuse_another_class(source: ModelSource, builder: ModelBuilder) -> None:
    """A subclass that was passed in Python may compute something else than the class of its family."""
    described = read_optional_json(Path(source.files, "config.json")) if source.checkpoint else {}
    built = type(builder.meta_model).__name__
    if (trained := described.get("architectures", [built])[0]) != built and not source.config.model.factory:
        raise UserError(
            f"The run trained a {trained}, which was passed in Python. Say how to build it with model.factory, or name "
            f"an export to load that as a {built}."
        )


@contextmanager
def load(source: ModelSource, tokenizer: Any, builder: ModelBuilder) -> Iterator[LoadedModel]:
    """Within this, the model runs without gradients. Its precision is chosen anew, and is not that of its run."""
    _refuse_another_class(source, builder)
    config, world = source.config, World.join(Launch())
    dtype = DTYPES[precision := choose_precision(config.train.precision, Hardware.of_job(world))]
    attention = builder.choose_attention(world.device.type, dtype)
    model = builder.build(Placement(dtype), attention, will_be_overwritten=source.checkpoint is not None)
    autocast = torch.autocast(world.device.type, dtype, enabled=dtype != torch.float32)
    with torch.no_grad(), autocast, fast_matmuls(world.device):
        if source.checkpoint:
            restore_weights(model, source.checkpoint)
        elif (Path(source.files) / ADAPTER_CONFIG).exists():
            model = _adapted(model, Path(source.files))
        builder.stages.apply(model.to(world.device).eval(), -1)
        window = window_of(source, model)
        inputs = ProbeInputs(builder.tokens, window, world.device, dtype)
        with closing(ModelWithLoss(model)) as module:
            loss, facts = probe_for_evaluation(module, inputs, config.data)
            settings = config.model.model_copy(update={"chunked_loss": "auto"})
            install_kernels(module, loss, facts, inputs, settings, Plan(world.device.type, precision=precision))
            yield LoadedModel(module, tokenizer, facts, world, window)


def window_of(source: ModelSource, model: nn.Module) -> int:
    """`data.seq_len`. Its default gives way to a shorter context."""
    seq_len = source.config.data.seq_len
    return seq_len if "data.seq_len" in source.overridden else min(seq_len, context_of(model) or seq_len)


def _adapted(base: Any, folder: Path) -> nn.Module:
    import peft

    file = folder / ADAPTER_WEIGHTS
    if not file.exists():
        raise UserError(f"{folder} has no {file.name}. Pickled weights are not loaded.")
    embedding = next(name for name, p in base.named_parameters() if p is base.get_input_embeddings().weight)
    with safe_open(file, "pt") as saved:
        if adapter_key(embedding) in saved.keys():  # noqa: SIM118 - It is not a dict.
            base.resize_token_embeddings(saved.get_slice(adapter_key(embedding)).get_shape()[0], mean_resizing=False)
    return peft.PeftModel.from_pretrained(base, folder).get_base_model()
