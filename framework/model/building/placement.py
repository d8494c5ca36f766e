"""Where a model's weights go while it is being built."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn


class Placement:
    """This one keeps every weight in full. An engine that partitions weights overrides these methods."""

    is_collective = False
    """Whether the ranks talk to each other while they place weights."""

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        self.dtype = dtype

    def keep(self, parameters: Iterable[nn.Parameter]) -> None:
        """Take over parameters whose values are final."""
        for parameter in parameters:
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(self.dtype)

    def loading(self) -> AbstractContextManager[object]:
        """Within this, transformers puts what it loads or resizes in place by itself."""
        return nullcontext()

    def gathered(self, parameters: list[nn.Parameter]) -> AbstractContextManager[object]:
        """Within this, `parameters` can be read and changed in full."""
        return nullcontext()
