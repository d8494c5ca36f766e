"""Building a user's own torch module from `model.factory`."""

from collections.abc import Sequence

from torch import nn
from transformers import PreTrainedModel

from framework import user_code
from framework.config.schema import ModelConfig
from framework.errors import UserError
from framework.seeds import seed_everything


def call_factory(config: ModelConfig, seed: int, contexts: Sequence[int], **offered: int) -> nn.Module:
    """Call the factory with its own arguments, and with `seq_len` and those of `offered` if it has such parameters.

    A transformers model is built for the first context, since stages can grow it. Any other is built for the longest.
    """
    factory = user_code.find(str(config.factory), "model.factory")
    if isinstance(factory, nn.Module):
        raise UserError(
            f"model.factory: '{config.factory}' is not a function or a class. Name one that builds the module."
        )
    for seq_len in dict.fromkeys([contexts[0], max(contexts)]):
        make = user_code.bind(
            factory, "model.factory_args", config.factory_args, offered=offered | {"seq_len": seq_len}
        )
        seed_everything(seed, "factory")
        if isinstance(module := make(), PreTrainedModel) or make.keywords.get("seq_len") != seq_len:
            break
    if not isinstance(module, nn.Module):
        raise UserError(f"model.factory: {config.factory} returned {type(module).__name__}, not a torch module")
    return module
