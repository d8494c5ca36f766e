"""CUDA graphs: a micro-batch's forward pass, loss and backward pass, recorded once and replayed in a single launch.

A replay runs no Python. So the inputs are copied into fixed tensors, and a model is recorded only after rehearsals have
shown that it does nothing on the host. On CPU all of this runs too, except that a replay calls the model again.
"""

import gc
import logging
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress
from typing import Any

import torch
from torch import Tensor, nn

from framework.model import routers
from framework.model.loss.model_call import MicroBatch
from framework.model.loss.model_with_loss import Loss
from framework.system.errors import UserError, first_line
from framework.system.seeds import host_generator_states, restoring_generators

log = logging.getLogger(__name__)

_TOLERANCE = 0.02
"""Some kernels sum in an order that varies."""

_CONSTANTS = {bool, int, float}

ForwardBackward = Callable[[MicroBatch, Tensor, bool], Loss]
"""One micro-batch's passes, given the weight of its loss and whether it is the step's first."""


class _CannotRecord(Exception):
    """A model that no graph can record. The message completes "because"."""


@dataclass(frozen=True)
class _Graph:
    inputs: MicroBatch
    replay: Callable[[], Loss]


class GraphRunner:
    """Records a graph for each shape of input, and replays it. The graphs share memory, as one runs at a time."""

    def __init__(
        self,
        run: ForwardBackward,
        gradient_norm: Callable[[], Tensor],
        model: nn.Module,
        device: torch.device,
        *,
        required: bool,
    ) -> None:
        self._run, self._device, self._required = run, device, required
        self._modules, self._parameters = list(model.modules()), list(model.parameters())
        self._model, self._gradient_norm = model, gradient_norm
        self._weight = torch.zeros((), device=device)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._graphs: dict[Hashable, _Graph] = {}
        self._pool: Any = None
        self._rehearsed: set[Hashable] = set()
        self._settings: list[Any] = []
        self.has_given_up = False

    def __call__(self, micro: MicroBatch, weight: float, first: bool) -> Loss:
        """The result holds until the next call. Seed the generators before this: a replay draws as a call would."""
        micro = micro.with_fixed_shapes()
        graph = self._graph_for(micro, weight, first)
        self._weight.fill_(weight)
        if graph is None:
            return self._run(micro, self._weight, first)
        for fixed, new in zip(graph.inputs, micro, strict=True):
            if isinstance(fixed, Tensor):
                fixed.copy_(new)  # type: ignore[arg-type]
        return graph.replay()

    def release(self) -> None:
        """Free the graphs' memory. They are recorded again when they are needed."""
        had_memory, self._graphs, self._pool = self._pool is not None, {}, None
        if had_memory:  # While a cycle of references keeps one graph alive, torch keeps all of their memory.
            gc.collect()

    def _graph_for(self, micro: MicroBatch, weight: float, first: bool) -> _Graph | None:
        if first and self._settings != self._read_settings():  # A callback has changed the model.
            self._rehearsed.clear()
            self.release()
        key = first, _shapes(micro)
        try:
            if key not in self._graphs:
                # A step's first micro-batch overwrites the gradients. Trials of a later one must add 0 to them.
                self._weight.fill_(weight * first)
                with self._leaving_no_trace():
                    inputs = MicroBatch(*(part.clone() if isinstance(part, Tensor) else part for part in micro))  # type: ignore[arg-type]
                    graph = self._record(inputs, first)
                self._graphs[key], self._settings = graph, self._read_settings()
        except _CannotRecord as obstacle:
            if self._required:
                raise UserError(f"model.cuda_graphs is true, but {obstacle}. Set it to auto.") from None
            log.info("CUDA graphs are off from here on, because %s", obstacle)
            self.has_given_up = True
            self.release()
        return self._graphs.get(key)

    def _record(self, inputs: MicroBatch, first: bool) -> _Graph:
        run = partial(self._run, inputs, self._weight, first)
        # Another number of documents runs the same kernels, and needs no rehearsal.
        kind = _shapes(inputs._replace(document_bounds=None)), inputs.document_bounds is None
        if kind in self._rehearsed:
            return _Graph(inputs, self._capture(run))
        self.release()  # A rehearsal needs as much memory as the graphs hold.
        expected = torch.stack([self._rehearse(run).double(), self._gradient_norm() / (2 if first else 1)])
        replay = self._capture(run)
        self._weight /= 2  # A replay that wrote no gradient would otherwise pass with the rehearsal's.
        found = torch.stack([replay().total.double(), self._gradient_norm()])
        if expected.isfinite().all() and not torch.allclose(found, expected, rtol=_TOLERANCE):
            raise _CannotRecord("a replay gives another loss or gradient than a plain call")
        self._rehearsed.add(kind)
        return _Graph(inputs, replay)

    def _rehearse(self, run: Callable[[], Loss]) -> Tensor:
        """The loss of a plain call. The first call compiles and caches, so only the second is watched."""
        if self._has_hooks():
            raise _CannotRecord("the model has hooks, which a replay would not call")
        if self._stream:
            torch.cuda.empty_cache()
        with restoring_generators(self._device):
            run()
        before = self._read_settings(), host_generator_states(self._device)
        with restoring_generators(self._device), _refusing_waits(self._device):
            loss = run().total
            if before != (self._read_settings(), host_generator_states(self._device)):
                raise _CannotRecord("the model keeps count or draws random numbers on the host")
        return loss

    def _capture(self, run: Callable[[], Loss]) -> Callable[[], Loss]:
        if not self._stream:
            return run
        graph, self._pool = torch.cuda.CUDAGraph(), self._pool or torch.cuda.graph_pool_handle()
        try:
            # Other threads, such as NCCL's watchdog, may go on using the device.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                loss = _as_obstacle(run)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # The capture could not even end, and has left torch's generators unusable.
            raise UserError(
                f"Recording a CUDA graph fails ({first_line(error)}). Set model.cuda_graphs=false."
            ) from None

        def replay() -> Loss:
            graph.replay()
            return loss

        return replay

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        """Passes within this leave the buffers and the generators as they were."""
        buffers = {name: buffer.clone() for name, buffer in self._model.named_buffers()}
        self._synchronize()
        try:
            with restoring_generators(self._device), torch.cuda.StreamContext(self._stream):
                yield
        finally:
            self._synchronize()
            for parameter in self._parameters:  # A pass that failed may have left one.
                parameter.grad = None
            for name, values in buffers.items():
                if (buffer := self._model.get_buffer(name)).shape == values.shape:  # Otherwise it is a cache.
                    buffer.data.copy_(values)

    def _synchronize(self) -> None:
        if self._stream:
            torch.cuda.synchronize(self._device)

    def _read_settings(self) -> list[Any]:
        """What a graph takes to be constant: the modules' numbers and flags, their hooks, and where tensors lie."""
        attributes = [*chain.from_iterable(map(dict.values, map(vars, self._modules)))]
        values = [*compress(attributes, map(_CONSTANTS.__contains__, map(type, attributes)))]  # The GPU waits for this.
        buffers = [buffer for module in self._modules for buffer in module._buffers.values() if buffer is not None]
        return [values, self._has_hooks(), [tensor.data_ptr() for tensor in (*self._parameters, *buffers)]]

    def _has_hooks(self) -> bool:
        """transformers' own hooks and those on routers do not count, since they only pass tensors on."""
        of_modules = ((m._forward_pre_hooks, m._forward_hooks, m._backward_hooks) for m in self._modules)
        tables = [*(table for tables in of_modules for table in tables), *(p._backward_hooks for p in self._parameters)]
        hooks = (hook for table in tables if table for hook in table.values())
        harmless = ("transformers.", routers.__name__)
        return not all(str(getattr(hook, "__module__", "")).startswith(harmless) for hook in hooks)


def _as_obstacle(run: Callable[[], Loss]) -> Loss:
    try:
        return run()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise _CannotRecord(f"the capture fails ({first_line(error)})") from None


def _shapes(micro: MicroBatch) -> tuple[Any, ...]:
    return tuple(part.shape if isinstance(part, Tensor) else part for part in micro)


@contextmanager
def _refusing_waits(device: torch.device) -> Iterator[None]:
    """A wait for the device during a capture would leave CUDA in a state that torch cannot always undo."""
    if device.type != "cuda":
        yield
        return
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        raise _CannotRecord("the model waits for the device within a micro-batch") from None
    finally:
        torch.cuda.set_sync_debug_mode(mode)
