"""Building a user's own torch module from `model.factory`."""

from torch import nn

from framework import user_code
from framework.config.schema import ModelConfig
from framework.errors import UserError


def call_factory(config: ModelConfig, **offered: int) -> nn.Module:
    """Call the factory with its own arguments, and those of `offered` that it has a parameter for."""
    factory = user_code.find(str(config.factory), "model.factory")
    if isinstance(factory, nn.Module):
        raise UserError(
            f"model.factory: '{config.factory}' is not a function or a class. Name one that builds the module."
        )
    module = user_code.bind(factory, "model.factory_args", config.factory_args, offered=offered)()
    if not isinstance(module, nn.Module):
        raise UserError(f"model.factory: {config.factory} returned {type(module).__name__}, not a torch module")
    return module
