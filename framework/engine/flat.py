"""A rank's trained weights as flat tensors: fp32 masters, their gradients, and the copy that the model computes with.

This is ZeRO's layout without the partitioning. A pass over all weights is then one kernel, whatever their number.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from framework.distributed.regions import Region
from framework.optim.state import FlatSlice

_ALIGNMENT = 128
"""Each weight starts at a multiple of this many values, as fast matmuls and compiled kernels need."""
_NORM_ROW = 1024
"""On CPU, torch's norm of a long vector is slow, and loses the small squares. So does a dot product."""


class FlatWeights:
    """The trained weights as flat tensors, of which each of the optimizer's groups gets one in place of its own."""

    def __init__(self, optimizer: torch.optim.Optimizer, device: torch.device) -> None:
        groups = optimizer.param_groups
        self.masters = torch.zeros(sum(_room(p) for group in groups for p in group["params"]), device=device)
        self.gradients = torch.zeros_like(self.masters)
        self.spans: dict[nn.Parameter, slice] = {}
        self.slices: dict[nn.Parameter, FlatSlice] = {}
        end, self._groups = 0, dict[Tensor, slice]()
        for group in groups:
            start, parameters = end, group["params"]
            of_group = slice(start, start + sum(map(_room, parameters)))
            flat = nn.Parameter(self.masters[of_group])
            flat.grad, group["params"] = self.gradients[of_group], [flat]
            self._groups[flat] = of_group
            for parameter in parameters:
                self.spans[parameter] = slice(end, end + parameter.numel())
                whole = Region.flat(0, parameter.numel())
                self.slices[parameter] = FlatSlice(parameter.shape, flat, end - start, whole)
                parameter.data = self._part(self.masters, parameter).copy_(parameter.detach())
                end += _room(parameter)
        self._stale: set[nn.Parameter] = set()
        self.may_be_edited = True
        """If not, no checksum is taken to see whether something has written to the working weights."""
        self.compute_in(torch.float32)

    def _part(self, flat: Tensor, parameter: nn.Parameter) -> Tensor:
        return flat[self.spans[parameter]].view(parameter.shape)

    def _alias(self, flat: Tensor, parameter: nn.Parameter) -> Tensor:
        """The same memory, as a storage of its own.

        Accelerate takes the views of one storage for tied weights and saves only one, and `torch.save` writes the whole
        storage of any view. autograd adds in place only to what it takes for the sole owner of its memory.
        """
        return torch.from_dlpack(torch.to_dlpack(self._part(flat, parameter)))

    def compute_in(self, dtype: torch.dtype) -> None:
        """Give the model working weights of this type. In fp32 those are the masters themselves."""
        self._working = self.masters.to(dtype)
        for parameter in self.spans:
            parameter.data = self._alias(self._working, parameter)
        self._addresses = {parameter: parameter.data_ptr() for parameter in self.spans}
        self._by_address = {address: parameter for parameter, address in self._addresses.items()}
        self.refresh()

    def reclaim(self) -> None:
        """Take back, with its new values, any weight that was given other storage, as by `p.data = ...`."""
        for parameter, address in self._addresses.items():
            if parameter.data_ptr() != address:
                parameter.data = self._alias(self._working, parameter).copy_(parameter.detach())

    @property
    def dtype(self) -> torch.dtype:
        return self._working.dtype

    @property
    def working(self) -> dict[Tensor, Tensor]:
        """The working copy of each of the optimizer's flat weights."""
        return {flat: self._working[span] for flat, span in self._groups.items()}

    def refresh(self, *, is_rounded: bool = False) -> None:
        """Round the masters into the working weights, unless the update has."""
        if not is_rounded:
            self._working.copy_(self.masters)
        self._refreshed = self._checksum()

    def were_edited(self) -> Tensor:
        """Whether something, such as a callback, has written to the working weights since `refresh`."""
        return (self._checksum() != self._refreshed) & self.may_be_edited

    def adopt_edits(self) -> None:
        for parameter in self.spans:
            master = self._part(self.masters, parameter)
            master.copy_(master.where(master.to(parameter.dtype) == parameter, parameter.detach()))
        self.refresh()

    def _checksum(self) -> Tensor:
        copied = self._working[:0] if self._working is self.masters or not self.may_be_edited else self._working
        return copied.view(torch.int64).sum()

    def collect_gradients(self, on_gradient: Callable[[nn.Parameter], None]) -> ExitStack:
        """Until the result is closed, each gradient goes into `gradients` as soon as it exists, and is freed."""

        def collect(parameter: nn.Parameter) -> None:
            if parameter.grad is None:  # A kernel has added it.
                return
            total = self._part(self.gradients, parameter)
            (total.copy_ if parameter in self._stale else total.add_)(parameter.grad)
            self._stale.discard(parameter)
            parameter.grad = None
            on_gradient(parameter)

        hooks = ExitStack()
        for parameter in self.spans:
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(collect))
        return hooks

    def sum_of(self, weight: Tensor) -> tuple[Tensor, bool]:
        """The gradient of a working weight, for a kernel to add to, and whether it must overwrite it instead."""
        parameter = self._by_address[weight.data_ptr()]
        is_stale = parameter in self._stale
        self._stale.discard(parameter)
        return self._alias(self.gradients, parameter), is_stale

    def has_gradient_hooks(self) -> bool:
        """Whether anything else waits for a weight's gradient, such as wandb's `watch`."""
        return any(each._backward_hooks or len(each._post_accumulate_grad_hooks) > 1 for each in self.spans)

    def spare_room(self, parameter: Any) -> Tensor | None:
        """The place of its gradient, while that holds nothing."""
        return self._alias(self.gradients, parameter) if parameter in self._stale else None

    @contextmanager
    def accumulating(self, *, first: bool) -> Iterator[None]:
        """Wrap each backward pass in this. A step's `first` overwrites the gradients, which saves clearing them."""
        self._stale = set(self.spans) if first else set()
        yield
        for parameter in self._stale:  # Under ZeRO an unused weight decays too, and its moments fade.
            self._part(self.gradients, parameter).zero_()

    def gradient_norm(self) -> Tensor:
        if self.gradients.is_cuda:
            return torch.linalg.vector_norm(self.gradients).double()
        whole = len(self.gradients) // _NORM_ROW * _NORM_ROW
        rows = torch.linalg.vector_norm(self.gradients[:whole].view(-1, _NORM_ROW), dim=1)
        return torch.linalg.vector_norm(torch.cat([rows, self.gradients[whole:]]), dtype=torch.float64)


def _room(parameter: Tensor) -> int:
    return -(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT
