"""Compiling a model's blocks, and counting which of them torch has really compiled."""

import os
import shutil
import subprocess
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._functorch import partitioners
from transformers.utils.output_capturing import _active_collector

from framework.model.recompute import is_recomputed, recomputing_with
from framework.model.routers import recording_routers
from framework.model.structure import blocks_of, own_blocks
from framework.system.errors import first_line
from framework.system.patching import replaced

_graphs_run = 0


def missing_compiler(device: str) -> str | None:
    """What torch.compile lacks on this machine, for this type of device."""
    from torch._inductor import cpp_builder, exc
    from torch.utils._triton import has_triton

    if device == "cuda":
        if not has_triton():
            return "Triton"
        compiler = os.environ.get("CC") or shutil.which("gcc") or "clang"  # As Triton looks for it.
    else:
        try:
            compiler = cpp_builder.get_cpp_compiler()
        except exc.InvalidCxxCompiler as error:
            return f"a C++ compiler ({first_line(error)})"
    headers = [f"-I{sysconfig.get_path('include')}", "-include", "Python.h"]
    try:
        subprocess.run([compiler, "-fsyntax-only", *headers, "-xc", os.devnull], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return "a C compiler that finds Python's headers"
    return None


def parts_to_compile(model: Any, *, whole: bool, norms: bool) -> list[nn.Module]:
    """The blocks, and perhaps the `whole` decoder too. The `norms` around them each take a dozen passes if left out."""
    blocks, inside = own_blocks(model), {module for _, block in blocks_of(model) for module in block.modules()}
    outside = [m for m in model.modules() if norms and m not in inside and type(m).__name__.endswith("RMSNorm")]
    return [*blocks, *outside, *([model.base_model] if whole else [])] if blocks else [model]


@dataclass
class Compilation:
    """What has become of the compiled parts. torch runs a part as it is if it cannot compile it."""

    limit: int
    """How often one function may be compiled."""
    is_lean: Callable[[], bool]
    """Whether a block is to keep only the results of its matmuls and its attention."""
    graphs: dict[nn.Module, int] = field(default_factory=dict)
    """How many compiled graphs each part ran in its latest call."""
    broken: set[tuple[type, ...]] = field(default_factory=set)
    """The kinds of part that do not trace as one graph, each as the classes of its modules."""
    reason: str = "torch has passed them by"
    """Why the last of those does not."""

    def count(self, model: nn.Module) -> tuple[int, int]:
        """How many blocks have run compiled code, their own or the decoder's, and how many have run at all."""
        graphs = {module: count for part, count in self.graphs.items() for module in part.modules()}
        blocks = [block for _, block in blocks_of(model)] or [model]
        ran = [graphs[block] for block in blocks if block in graphs]
        return sum(map(bool, ran)), len(ran)


@contextmanager
def compiled_forwards(
    parts: list[nn.Module],
    cache: Path,
    options: dict[str, Any] | None = None,
    *,
    one_width: bool = True,
    is_lean: Callable[[], bool] = bool,
) -> Iterator[Compilation]:
    """Parts of one class share a compilation, unless they read a number of their own, such as their depth.

    If rows have `one_width`, each part may be compiled for packed rows and for plain ones. Otherwise torch's limit
    holds, after which new widths run as they are.
    """
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # torch's own place is in /tmp, which a requeued job does not find again.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR", default_cache_dir()) == default_cache_dir():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    compilation = Compilation(torch._dynamo.config.recompile_limit + 2 * len(parts) * one_width, is_lean)
    backend = partial(_counting_inductor, config_patches=options) if options else _counting_inductor
    with ExitStack() as stack:
        for part in parts:
            # Compiling the module's call would trace its hooks too, which are ZeRO-3's communication.
            stack.enter_context(replaced(part, "forward", _CompiledForward(part, parts, compilation, backend)))
        stack.enter_context(_compiler_settings(compilation))
        stack.enter_context(_random_states_among_tensors())
        if F.linear is not torch._C._nn.linear:
            stack.enter_context(replaced(F, "linear", _plain_when_traced(F.linear)))
        yield compilation


@contextmanager
def _compiler_settings(compilation: Compilation) -> Iterator[None]:
    with (
        torch._dynamo.config.patch(
            recompile_limit=compilation.limit,
            suppress_errors=True,  # What fails to compile runs as it is, with torch's warning.
            skip_fwd_side_effects_in_bwd_under_checkpoint=True,  # A recomputation need not collect outputs again.
        ),
        _recomputing_joins() if compilation.is_lean() else nullcontext(),
        torch._functorch.config.patch(
            ban_recompute_materialized_backward=not compilation.is_lean(),
            recompute_views=True,  # A view of a weight that is kept would keep ZeRO-3 from freeing the weight.
            graphsafe_rng_functionalization=False,  # It draws recomputed dropout from generators that we do not seed.
        ),
    ):
        yield


def _recomputing_joins() -> AbstractContextManager[None]:
    """torch never computes a `cat` again. RoPE has one, and would keep queries and keys beside their norms' inputs."""
    operators = partitioners.get_default_op_list

    def with_joins() -> Any:
        (found := operators()).recomputable_ops.add(torch.ops.aten.cat)
        return found

    return replaced(partitioners, "get_default_op_list", with_joins)


def _plain_when_traced(replacement: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """ZeRO-3 replaces `F.linear` with one that reads each weight's number, so that no two blocks would share code."""

    def either(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return (torch._C._nn.linear if torch.compiler.is_compiling() else replacement)(input, weight, bias)

    return either


class _CompiledForward:
    """Only training runs the compiled code, since other calls vary in their shapes.

    A part is one graph if it can be, since the compiler then recomputes no more than the backward pass needs.
    """

    def __init__(self, part: nn.Module, parts: list[nn.Module], compilation: Compilation, backend: Any) -> None:
        self.__wrapped__, self._part, self._compilation = part.forward, part, compilation
        self._kind = tuple(map(type, part.modules()))
        self._holds_parts = not set(parts).isdisjoint(list(part.modules())[1:])
        self._compiled, self._compiled_apply = _compile(part.forward, backend), _compile(_apply, backend)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return self.__wrapped__(*arguments, **named)
        before, result = _graphs_run, self._run(*arguments, **named)
        if not (self._holds_parts and self._kind in self._compilation.broken):
            self._compilation.graphs[self._part] = _graphs_run - before
        return result

    def _run(self, *arguments: Any, **named: Any) -> Any:
        call = partial(self._call, _active_collector.get() or {})
        if self._kind not in self._compilation.broken:
            before = _graphs_run
            try:
                with torch._dynamo.error_on_graph_break(True):
                    return call(self._compiled, *arguments, **named)
            except Exception as error:  # The tracer's faults are of any class. One of the model's own comes again.
                if _graphs_run > before:
                    raise
                self._compilation.broken.add(self._kind)
                self._compilation.reason = f"torch cannot compile them whole ({first_line(error)})"
        if self._holds_parts:
            return self.__wrapped__(*arguments, **named)
        if not is_recomputed(self._part):
            return call(self._compiled, *arguments, **named)
        # torch compiles nothing of a checkpoint that it cannot trace whole, so the graphs go inside the checkpoint.
        with recomputing_with(self._part, partial(call, self._compiled_apply)):
            return self.__wrapped__(*arguments, **named)

    def _call(self, outputs: dict[str, Any], compiled: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        # A recomputation runs in autograd's thread, and each thread has its own settings.
        with _compiler_settings(self._compilation), _collecting_apart(outputs), recording_routers():
            return compiled(*arguments, **named)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model, such as a callback's average, must compute with its own weights."""
        return partial, (self.__wrapped__,)


def _apply(forward: Callable[..., Any], *arguments: Any) -> Any:
    return forward(*arguments)


def _compile(function: Callable[..., Any], backend: Any) -> Callable[..., Any]:
    """Kernels for static shapes do not depend on which shapes came first, which a resume would change."""
    return torch.compile(function, dynamic=False, backend=backend)


def _counting_inductor(graph: Any, inputs: list[Any], **options: Any) -> Callable[..., Any]:
    compiled = torch._dynamo.lookup_backend("inductor")(graph, inputs, **options)

    def run(*arguments: Any) -> Any:
        global _graphs_run
        _graphs_run += 1
        return compiled(*arguments)

    return run


@contextmanager
def _collecting_apart(outputs: dict[str, Any]) -> Iterator[None]:
    """Add what transformers' hooks collect in a compiled part, such as attention's weights, to `outputs`.

    The hooks find their lists through a ContextVar, which cannot be traced, or else through a global. Each call gets
    empty lists there, since the compiled code holds only for lists of one length.
    """
    # Hidden states are collected around the blocks, and not in them.
    own: dict[str, list[Tensor]] = {key: [] for key in outputs if "hidden_states" not in key}
    _active_collector.compiling, _active_collector.global_var = True, outputs | own
    try:
        yield
    finally:
        _active_collector.reset(None)
    for key, values in own.items():
        outputs[key] += values


@contextmanager
def _random_states_among_tensors() -> Iterator[None]:
    """Let a compiled block that communicates also recompute attention or dropout.

    Its forward graph hands the backward graph tensors, and then objects such as a device mesh. torch 2.13 and 2.14
    add the generators' states after those objects, and then take each for the other.
    """
    add_states = partitioners.functionalize_rng_ops

    def add_states_in_order(joint: Any, forward: Any, backward: Any, symbols: int) -> tuple[Any, Any]:
        outputs, inputs = list(forward.graph.output_node().args[0]), backward.graph.find_nodes(op="placeholder")
        forward, backward = add_states(joint, forward, backward, symbols)
        if objects := list(filter(getattr(partitioners, "is_opaque_node", lambda _: False), inputs)):
            for state in backward.graph.find_nodes(op="placeholder"):
                if state not in inputs:
                    objects[0].prepend(state)
            output, at = forward.graph.output_node(), len(outputs) - symbols - len(objects)
            output.args = ((*outputs[:at], *(each for each in output.args[0] if each not in outputs), *outputs[at:]),)
            forward.recompile(), backward.recompile()
        return forward, backward

    with replaced(partitioners, "functionalize_rng_ops", add_states_in_order):
        yield
