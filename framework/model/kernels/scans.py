"""The functions that run along a row in state-space, linear-attention and convolution layers, and their GPU kernels.

transformers takes a package's kernel whenever one is installed. Here the plain function is the default, and a
package's kernels are used once they have passed their check.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from itertools import islice
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from framework.config.schema import ModelConfig
from framework.model import compat
from framework.model.facts import ModelFacts, ProbeInputs
from framework.model.kernels.base import Comparison, ForwardContext, Kernel
from framework.model.kernels.mamba import selective_scan
from framework.plan import Plan
from framework.system.patching import replaced


class Scan(NamedTuple):
    package: str
    axes: dict[str, str]
    """A letter for each dimension of each argument: row, time, heads (which are independent), groups of heads, and
    other sizes. The result is laid out as the first."""
    trial: Callable[..., Tensor]
    """Calls a function of this kind, given normal random values for those arguments."""


def _try_delta_rule(scan: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    return scan(q, k, v, g=-F.softplus(g.float() - 3), beta=beta.sigmoid(), use_qk_l2norm_in_kernel=True)[0]


def _try_mamba2(scan: Callable[..., Any], x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, *rest: Tensor) -> Any:
    D, bias = rest
    return scan(x, dt, -A.float().exp(), B, C, chunk_size=64, D=D, dt_bias=bias - 3, dt_softplus=True)


def _try_mamba(scan: Callable[..., Any], x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, *rest: Tensor) -> Any:
    D, z, bias = rest
    return scan(x, dt, -A.float().exp(), B, C, D=D.float(), z=z, delta_bias=bias.float() - 3, delta_softplus=True)


_DELTA_RULE = {"query": "rthd", "key": "rthd", "value": "rthd", "g": "rth", "beta": "rth"}
SCANS = {
    "causal_conv1d_fn": Scan(
        "causal_conv1d",
        {"hidden_states": "rht", "weight": "hk", "bias": "h"},
        lambda scan, *tensors: scan(*tensors, activation="silu"),
    ),
    "mamba_selective_scan": Scan(
        "mamba_ssm",
        {"hidden_states": "rht", "dt": "rht", "A": "hn", "B": "rnt", "C": "rnt", "D": "h", "z": "rht"}
        | {"delta_bias": "h"},
        _try_mamba,
    ),
    "mamba2_chunk_scan": Scan(
        "mamba_ssm",
        {"hidden_states": "rthd", "dt": "rth", "A": "h", "B": "rtgn", "C": "rtgn", "D": "h", "dt_bias": "h"},
        _try_mamba2,
    ),
    "torch_chunk_gated_delta_rule": Scan("fla", _DELTA_RULE, _try_delta_rule),
    "chunk_kimi_delta_attention": Scan("fla", _DELTA_RULE | {"g": "rthd"}, _try_delta_rule),
}
"""By the global names under which each family's module has its own copy."""
_WHOLE_LAYERS = ("mamba_inner_fn", "mamba2_split_conv1d_scan_combined")
"""Kernels without a plain twin to check them against. Their plain functions return None, and the layer goes on."""
_TRIAL_SIZES = {"r": 2, "t": 128, "h": 8, "g": 2, "d": 64, "n": 16, "k": 4}


def scans_of(model: nn.Module) -> list[tuple[ModuleType, str]]:
    """Each scan that the model's layers may call, as their module of transformers and its name there."""
    classes = dict.fromkeys(
        type(module) for module in model.modules() if type(module).__module__.startswith("transformers.")
    )
    modules = filter(None, dict.fromkeys(map(inspect.getmodule, classes)))
    return [(module, name) for module in modules for name in SCANS if hasattr(module, name)]


@cache
def stock_scan(module: ModuleType, name: str) -> Callable[..., Any]:
    """transformers' own function, which prefers a package's kernel. The first call comes before it is replaced."""
    return getattr(module, name)


def plain_scan(module: ModuleType, name: str) -> Callable[..., Any]:
    plain = compat.without_kernels(stock_scan(module, name))
    return selective_scan if name == "mamba_selective_scan" else plain


@contextmanager
def plain_scans(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        found = scans_of(model)
        found += dict.fromkeys((module, name) for module, _ in found for name in _WHOLE_LAYERS if hasattr(module, name))
        for module, name in found:
            stack.enter_context(replaced(module, name, plain_scan(module, name)))
        yield


@dataclass(frozen=True)
class PackageScans(Kernel):
    package: ClassVar[str]
    devices: ClassVar[set[str]] = {"cuda"}

    def applies(self, config: ModelConfig, plan: Plan) -> bool:
        is_needed = any(SCANS[name].package == self.package for name in self.facts.scans)
        return is_needed and plan.device in self.devices and find_spec(self.package) is not None

    def _scans(self, model: nn.Module) -> list[tuple[ModuleType, str]]:
        return [(module, name) for module, name in scans_of(model) if SCANS[name].package == self.package]

    @contextmanager
    def install(self, model: nn.Module, context: ForwardContext) -> Iterator[None]:
        with ExitStack() as stack:
            for module, name in self._scans(model):
                stack.enter_context(replaced(module, name, stock_scan(module, name)))
            yield

    def comparison(self, model: nn.Module, inputs: ProbeInputs, z_loss: float) -> Comparison:
        scans = self._scans(model)

        def results(find: Callable[..., Any], *tensors: Tensor) -> Tensor:
            left = iter(tensors)
            trials = ((SCANS[name], find(module, name)) for module, name in scans)
            return torch.cat([scan.trial(run, *islice(left, len(scan.axes))).flatten() for scan, run in trials])

        shapes = [tuple(_TRIAL_SIZES[axis] for axis in axes) for _, name in scans for axes in SCANS[name].axes.values()]
        return Comparison(partial(results, stock_scan), partial(results, plain_scan), shapes)


class CausalConvolution(PackageScans):
    name, package = "convolution of causal-conv1d", "causal_conv1d"


class MambaScans(PackageScans):
    name, package = "scan of mamba-ssm", "mamba_ssm"


class LinearAttention(PackageScans):
    name, package = "scan of flash-linear-attention", "fla"


def describe_scans(facts: ModelFacts, kernels: Sequence[Kernel]) -> list[str]:
    """For the log: which packages' kernels are in use, and which would be faster on a GPU."""
    used = [kernel for kernel in kernels if isinstance(kernel, PackageScans)]
    lacking = sorted({SCANS[name].package for name in facts.scans} - {kernel.package for kernel in used})
    plain = [f"scans in plain torch (without the kernels of {' and '.join(lacking)})"] if lacking else []
    return [*(f"the {kernel.name}" for kernel in used), *plain]
