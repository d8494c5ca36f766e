"""Building a user's own torch module from `model.factory`."""

import inspect
import re
import sys
from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from framework import user_code
from framework.config.schema import ModelConfig
from framework.system.errors import UserError, first_line
from framework.system.seeds import seed_everything

_CONFIG = re.compile(r"(?i)(config|cfg|conf|args|params|settings)$")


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
        try:
            make = user_code.bind(
                factory, "model.factory_args", config.factory_args, offered=offered | {"seq_len": seq_len}
            )
            seed_everything(seed, "factory")
            module = make()
        except (UserError, AttributeError, TypeError) as error:
            if advice := _builder_advice(factory, config):
                raise UserError(f"model.factory: {first_line(error).rstrip('.')}. {advice}") from None
            raise
        if isinstance(module, PreTrainedModel) or make.keywords.get("seq_len") != seq_len:
            break
    if not isinstance(module, nn.Module):
        raise UserError(f"model.factory: {config.factory} returned {type(module).__name__}, not a torch module")
    return module


def _builder_advice(factory: Any, config: ModelConfig) -> str | None:
    """The function to write for a class that takes one config object, as nanoGPT's does. YAML cannot make one."""
    parameters = inspect.signature(factory).parameters.values()
    required = [each for each in parameters if each.default is each.empty and each.kind == each.POSITIONAL_OR_KEYWORD]
    if not (inspect.isclass(factory) and len(required) == 1):
        return None
    name, stated = factory.__name__, getattr(required[0].annotation, "__name__", str(required[0].annotation))
    if not (_CONFIG.search(required[0].name) or _CONFIG.search(stated)):
        return None
    classes = [key for key, each in vars(sys.modules[factory.__module__]).items() if inspect.isclass(each)]
    kinds = (kind for kind in (stated, f"{name}Config", *classes) if kind in classes and _CONFIG.search(kind))
    where = str(config.factory).rpartition(":")[0]
    return (
        f"{name} takes a config object, so add a function that makes one to {where}:\n\n"
        "  def build(vocab_size, seq_len, **settings):\n"
        f"      config = {next(kinds, 'YourConfig')}(vocab_size=vocab_size, block_size=seq_len, **settings)\n"
        f"      return {name}(config)\n\n"
        f"Use your config's own name for block_size. Then set model.factory={where}:build, with the other settings in "
        "model.factory_args."
    )
