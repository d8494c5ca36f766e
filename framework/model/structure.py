"""What can be read from any model without its weights: its blocks, its head, its settings and its parameters' roles."""

import copy
import inspect
import logging
import re
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.fsdp import FSDPModule
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedConfig, PreTrainedModel

from framework.optim.build import Role
from framework.system.errors import first_line

log = logging.getLogger(__name__)

# The authors of the state-space models exempt these from decay; transformers' ports drop the mark.
_STATE_SPACE_PARAMETERS = {"A_log", "D", "dt_bias"}
CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "block_size")
BALANCING_KEYS = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight", "aux_loss_alpha")
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "top_k_experts", "moe_top_k", "moe_topk")


def shape_of(parameter: torch.Tensor) -> torch.Size:
    """The full shape, also of a parameter that is partitioned and so looks empty."""
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


def blocks_of(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The repeated layers, by name: the members of the outermost module lists."""
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList | nn.Sequential) and any(child.children()):
            yield prefix + name, child
        else:
            yield from blocks_of(child, f"{prefix}{name}.")


def own_blocks(model: nn.Module) -> list[nn.Module]:
    """The blocks, without those that another stage of a pipeline runs."""
    return [block for _, block in blocks_of(model) if not hasattr(block, "is_elsewhere")]


def block_of(name: str, blocks: Container[str]) -> str | None:
    """The one of `blocks` that holds the tensor of this name."""
    prefixes = (name[:end] for end, character in enumerate(name) if character == ".")
    return next((prefix for prefix in prefixes if prefix in blocks), None)


def parts_of(model: nn.Module) -> dict[str, list[str]]:
    """The names of each block's parameters. Those outside the blocks are the part that has an empty name."""
    blocks, parts = {name for name, _ in blocks_of(model)}, dict[str, list[str]]()
    for name, _ in model.named_parameters():
        parts.setdefault(block_of(name, blocks) or "", []).append(name)
    return parts


def head_of(model: nn.Module) -> nn.Module | None:
    """The layer that gives the logits."""
    if hasattr(model, "get_output_embeddings"):
        return model.get_output_embeddings()  # type: ignore[operator]
    inside = {module for _, block in blocks_of(model) for module in block.modules()}
    outside = [module for module in model.modules() if isinstance(module, nn.Linear) and module not in inside]
    return outside[-1] if outside else None


def is_plain_linear(layer: nn.Module | None) -> bool:
    """FSDP2 gives each of its units a subclass, which computes the same."""
    return type(layer) is nn.Linear or type(layer).__bases__ == (FSDPModule, nn.Linear)


def token_tables(model: PreTrainedModel) -> list[nn.Module]:
    """The layers that have a row for each token: the embedding, the head, and any embedding for the layers' inputs."""
    per_layer = (module for name, module in model.named_modules() if name.endswith("embed_tokens_per_layer"))
    return [
        each for each in (model.get_input_embeddings(), model.get_output_embeddings(), *per_layer) if each is not None
    ]


def without_adapters(model: nn.Module) -> nn.Module:
    """The model inside a user's `PeftModel`. Any other model is returned as it is."""
    return getattr(model, "get_base_model", lambda: model)()


def is_stock(model: nn.Module) -> bool:
    """Whether transformers' own code, and no subclass, patch or hook, makes the model's loss."""
    model = without_adapters(model)
    functions = (model.forward, getattr(model, "_loss_function", None) or model.forward)
    is_theirs = all(str(getattr(function, "__module__", "")).startswith("transformers.") for function in functions)
    is_theirs = is_theirs and getattr(type(model), "loss_function", None) is PreTrainedModel.loss_function
    return is_theirs and "forward" not in vars(model) and not model._forward_hooks


def settings_named(model: nn.Module, names: Iterable[str], *, or_zero: bool = False) -> list[Any]:
    """The values that a transformers model, or its language model's config, has under these names."""
    config = getattr(model, "config", None)
    if not isinstance(config, PreTrainedConfig):
        return []
    text = config.get_text_config()
    places = (model, text, getattr(text, "ffn_config", None))
    values = (getattr(place, name, None) for name in names for place in places)
    return [value for value in values if value or (or_zero and value == 0)]


def layer_sizes(config: Any, name: str) -> list[int]:
    """The values of a size in a language model's config. Where it differs by layer, reading it plainly raises."""
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    return [size for layer in layers if isinstance(size := getattr(layer, name, None), int) and size > 0]


def context_of(model: object) -> int | None:
    """The most positions that the model takes, if its config says."""
    config = getattr(model, "config", None)
    if isinstance(config, PreTrainedConfig):
        config = config.get_text_config()
    limits = (getattr(config, name, None) for name in CONTEXT_KEYS)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def attention_of(model: nn.Module) -> str:
    return getattr(getattr(model, "config", None), "_attn_implementation", None) or "its own"


def expert_count(model: nn.Module) -> int:
    """The experts in each block of a mixture, or 0. A config may state some although all of its blocks are dense."""
    if not any(re.search("expert|rout", name) for name, _ in model.named_parameters()):
        return 0
    return next((count for count in settings_named(model, _EXPERT_COUNTS) if isinstance(count, int) and count > 1), 0)


def experts_per_token(model: nn.Module) -> int:
    return next((count for count in settings_named(model, _EXPERTS_PER_TOKEN) if isinstance(count, int)), 1)


def has_experts(model: nn.Module) -> bool:
    return expert_count(model) > 0


def accepts_keyword(model: nn.Module, name: str) -> bool:
    """Whether the model's `forward` can be called with this keyword, which it may still ignore."""
    return any(p.name == name or p.kind == p.VAR_KEYWORD for p in inspect.signature(model.forward).parameters.values())


def takes_positions(model: nn.Module) -> bool:
    forwards = (vars(kind).get("forward") for kind in type(without_adapters(model)).__mro__)
    signatures = [inspect.signature(forward).parameters for forward in forwards if forward]
    # A subclass may hand everything on to its parent.
    passes_on = any(parameter.kind == parameter.VAR_KEYWORD for parameter in signatures[0].values())
    return any("position_ids" in names for names in (signatures if passes_on else signatures[:1]))


def parameter_roles(model: nn.Module) -> dict[nn.Parameter, Role]:
    """The role of each parameter that trains. A tied head counts as an embedding."""
    marked = set(getattr(model, "no_weight_decay", set)())
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    head = getattr(head_of(model), "weight", None)
    roles: dict[nn.Parameter, Role] = {}
    for name, parameter in model.named_parameters():
        owner, _, leaf = name.rpartition(".")
        if not parameter.requires_grad:
            continue
        if (
            name in marked
            or getattr(parameter, "_no_weight_decay", False)
            or leaf in _STATE_SPACE_PARAMETERS
            or leaf.endswith("bias")
            or "Norm" in type(model.get_submodule(owner)).__name__
            or (leaf != "weight" and sum(size > 1 for size in shape_of(parameter)) < 2)
            or len(shape_of(parameter)) < 2
        ):
            roles[parameter] = "no_decay"
        elif isinstance(model.get_submodule(owner), nn.modules.conv._ConvNd):
            roles[parameter] = "conv"
        else:
            roles[parameter] = "embedding" if parameter in embeddings else "head" if parameter is head else "matrix"
    return roles


def parameter_names(model: nn.Module) -> dict[nn.Parameter, list[str]]:
    """The names of each parameter. A tied one has several, and checkpoints use the first."""
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return names


def has_fp32_weights(model: nn.Module) -> bool:
    return any(parameter.dtype == torch.float32 for parameter in model.parameters())


def stays_in_fp32(model: nn.Module) -> set[nn.Parameter]:
    """The frozen weights that transformers never rounds, such as a router's bias."""
    names = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    return {p for name, p in model.named_parameters() if not p.requires_grad and any(part in name for part in names)}


def persistent_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    saved = model.state_dict(keep_vars=True)
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}


def meta_copy(model: nn.Module) -> nn.Module:
    """A copy whose parameters take no memory."""
    on_meta = {
        id(p): nn.Parameter(torch.empty(shape_of(p), dtype=p.dtype, device="meta"), p.requires_grad)
        for p in model.parameters()
    }
    return copy.deepcopy(model, on_meta)


@contextmanager
def without_weights() -> Iterator[None]:
    """Keeps a factory from making its weights. Accelerate's `init_empty_weights` would untie those that are tied."""

    twins = WeakIdKeyDictionary()

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter:
        if parameter.is_meta:
            return parameter
        return twins.setdefault(parameter, nn.Parameter(parameter.to("meta"), parameter.requires_grad))

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


def fill(parameter: nn.Parameter, values: torch.Tensor) -> None:
    """Give a parameter other storage, on any device, so that the modules that share it still do."""
    torch.utils.swap_tensors(parameter, nn.Parameter(values, parameter.requires_grad))


# Towers and their projectors, attention to an encoder, a classifier's pooler, and the indexer of sparse attention.
_SUSPECT = re.compile(
    r"vision|visual|image|img|video|audio|speech|tower|modal|projector|adapt[oe]r|vqmodel"
    r"|encoder_attn|cross_?att|pooler|indexer|mtp"
)
_TOKENS = 8


def unused_parameters(meta_model: PreTrainedModel) -> list[str]:
    """The weights that text never reaches, which would do nothing but decay if they trained.

    Freezing a weight that is used would be far worse, so both its name and a trace must say that it is not.
    """
    suspects = [name for name, _ in meta_model.named_parameters() if _SUSPECT.search(name)]
    if not suspects:
        return []
    model = meta_copy(meta_model).to("meta", torch.bfloat16)  # Experts' grouped matmul is traced in bf16 only.
    model.requires_grad_(True)  # So does `from_pretrained`, whatever the model's class has frozen.
    for training in (True, False):  # LayerDrop branches on a random value, which a trace does not have.
        try:
            reached = _reached(model.train(training))
            return [name for name in suspects if id(model.get_parameter(name)) not in reached]
        except Exception as error:  # noqa: BLE001 - Tracing is not what the model was written for.
            cause = first_line(error)
    log.warning("Cannot tell whether text reaches %s and its like. If not, they only decay. (%s)", suspects[0], cause)
    return []


def _reached(model: torch.nn.Module) -> set[int]:
    """The ids of the parameters in the autograd graph of the loss."""
    with FakeTensorMode(allow_non_fake_inputs=True), torch.enable_grad():
        ids = torch.zeros(1, _TOKENS, dtype=torch.long, device="meta")
        output = model(input_ids=ids, labels=ids, use_cache=False)
    nodes, seen = [output.loss.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}
