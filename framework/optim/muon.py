"""Muon for the hidden matrices and AdamW for the rest, with the same update on full and on partitioned weights."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor

from framework.config.train import OptimizerConfig
from framework.distributed.parallel_dims import ParallelDims
from framework.distributed.regions import Region
from framework.optim.state import FlatSlice, moments
from framework.system.patching import replaced

Stack = list[FlatSlice]
"""Parameters of one shape."""

_MOST_DIMENSIONS = 4


class Projections(NamedTuple):
    """The projections that lie side by side in one matrix, or in each of a stack's."""

    axis: int = -2
    features: tuple[tuple[int, ...], ...] = ()
    """Each one's places along that dimension. A matrix that is one projection has none."""

    @classmethod
    def of(cls, axis: int, groups: Tensor) -> Self:
        """`groups` has the number of each place's projection."""
        return cls(axis, tuple(sorted(tuple((groups == each).nonzero()[:, 0].tolist()) for each in groups.unique())))

    def shapes(self, shape: torch.Size) -> list[tuple[int, int]]:
        rows, columns = shape[-2:]
        sizes = [len(each) for each in self.features] or [shape[self.axis]]
        return [(size, columns) if self.axis == -2 else (rows, size) for size in sizes]


WHOLE = Projections()


class Exchange:
    """Brings each stack of partitioned matrices together on one rank, and sends every rank its part of the result.

    Rank r of the group gets stack r. Each direction is one all-to-all, in which only the parts themselves move.
    Values are copied and never summed, so it does not matter if several ranks hold the same ones.
    """

    def __init__(self, stacks: Sequence[Stack], group: dist.ProcessGroup | None, device: torch.device) -> None:
        """Tell each owner which regions the others hold. This is a collective call."""
        self._group, self._device, self._parts = group, device, [part for stack in stacks for part in stack]
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        stacks = [*stacks, *[[]] * (ranks - len(stacks))]
        self._own = stacks[rank]
        described = torch.tensor([_encoded(part.region) for part in self._parts], device=device)
        found = self._all_to_all(described, [len(self._own)] * ranks, [len(stack) for stack in stacks])
        self._regions = [_decoded(numbers) for numbers in found.tolist()]
        """The regions of this rank's stack that the ranks hold, by rank and then by matrix."""
        self._held = [sum(part.region.numel for part in stack) for stack in stacks]
        sizes, height = [region.numel for region in self._regions], len(self._own)
        self._owned = [sum(sizes[source * height : (source + 1) * height]) for source in range(ranks)]

    def gather(self) -> Tensor | None:
        """This rank's stack of whole gradients, if it has one."""
        held = torch.cat([part.of(part.flat.grad).to(self._device) for part in self._parts])  # type: ignore[arg-type]
        found = self._all_to_all(held, self._owned, self._held)
        if not self._own:
            return None
        whole = found.new_empty(len(self._own), *self._own[0].shape)
        for window, values in zip(self._windows(whole), found.split([r.numel for r in self._regions]), strict=True):
            window.copy_(values.view(window.shape))
        return whole

    def scatter(self, whole: Tensor | None) -> list[tuple[FlatSlice, Tensor]]:
        """Each of this rank's parts of all stacks, with its values from the stack's owner."""
        parts = [torch.empty(0, device=self._device)] if whole is None else [w.flatten() for w in self._windows(whole)]
        found = self._all_to_all(torch.cat(parts), self._held, self._owned)
        return list(zip(self._parts, found.split([part.region.numel for part in self._parts]), strict=True))

    def _windows(self, whole: Tensor) -> list[Tensor]:
        matrices = whole.unbind()
        return [region.of(matrices[index % len(matrices)]) for index, region in enumerate(self._regions)]

    def _all_to_all(self, sent: Tensor, received_sizes: list[int], sent_sizes: list[int]) -> Tensor:
        received = sent.new_empty(sum(received_sizes), *sent.shape[1:])
        dist.all_to_all_single(received, sent, received_sizes, sent_sizes, group=self._group)
        return received


def _encoded(region: Region) -> list[int]:
    return [len(region.start), *region.start, *region.size, *[0, 0] * (_MOST_DIMENSIONS - len(region.start))]


def _decoded(numbers: list[int]) -> Region:
    ndim, *rest = numbers
    return Region(tuple(rest[:ndim]), tuple(rest[ndim : 2 * ndim]))


_BETA = 0.95
_EPSILON = 1e-10

ParameterRows = tuple[str, range]
"""A parameter's name, and a range of its first dimension."""


class SecondMoments:
    """NorMuon's running mean square of each neuron's update. Dividing by its root has all neurons learn equally fast.

    The neurons lie along a projection's longer side. The moments are small, so every rank holds all of them, and a
    checkpoint need not know who orthogonalised what.
    """

    def __init__(self, shapes: Mapping[str, Sequence[int]], dims: ParallelDims, device: torch.device) -> None:
        self.values = {name: torch.zeros(*shape, device=device) for name, shape in shapes.items()}
        self._dims, self._device = dims, device
        self._new: dict[str, Tensor] = {}

    @contextmanager
    def step(self, names: Sequence[str]) -> Iterator[None]:
        """Within this, each piece of these parameters is normalised by one rank. Leaving it is a collective call."""
        old = [self.values[name] for name in names]
        flat = torch.zeros(sum(sizes := [each.numel() for each in old]), device=self._device)
        new = [part.view_as(each) for part, each in zip(flat.split(sizes), old, strict=True)]
        self._new = dict(zip(names, new, strict=True))
        yield
        if self._dims.ranks > self._dims.replicate:
            dist.all_reduce(flat, group=self._dims.replica_group(self._device.type))
        torch._foreach_copy_(old, new)

    def normalize(self, updates: Tensor, pieces: Sequence[ParameterRows], first: int) -> None:
        """Scale a stack of updates in place. Each matrix keeps its norm, so the moments need no bias correction.

        `first` is the number of neurons in the projections that come before this one in a fused matrix.
        """
        across = -1 if updates.shape[-2] >= updates.shape[-1] else -2
        squares = updates.square().mean(across)
        own = slice(first, first + squares.shape[-1])
        moments = torch.stack(_rows(self.values, pieces))[..., own].lerp_(squares, 1 - _BETA)
        torch._foreach_copy_([each[..., own] for each in _rows(self._new, pieces)], moments.unbind())
        scales = (moments.sqrt() + _EPSILON).reciprocal()
        before, after = squares.sum(-1, keepdim=True), (squares * scales.square()).sum(-1, keepdim=True)
        updates.mul_((scales * (before / after.clamp(min=_EPSILON)).sqrt()).unsqueeze(across))


def _rows(moments: Mapping[str, Tensor], pieces: Sequence[ParameterRows]) -> list[Tensor]:
    """Each piece's moments. Only a stack of matrices, such as a mixture's experts, is ever cut into pieces."""
    return [each[rows.start : rows.stop] if (each := moments[name]).ndim > 1 else each for name, rows in pieces]


_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_STACK_ELEMENTS = {"cpu": 2**24, "cuda": 2**27}


class Muon(torch.optim.AdamW):
    """Orthogonalises the updates of the groups that are marked `orthogonalize`, and leaves the others to AdamW."""

    def __init__(
        self,
        groups: list[dict[str, Any]],
        config: OptimizerConfig,
        dims: ParallelDims,
        device: torch.device,
        dtype: torch.dtype,
        fused: Mapping[str, Projections],
    ) -> None:
        """`fused` are the matrices that hold several projections, of which each gets an update of its own."""
        super().__init__(groups, lr=config.lr, betas=config.betas, eps=config.eps, fused=True)
        self._momentum, self._dims, self._device = config.muon_momentum, dims, device
        # The Gram form needs fp16's three more bits, and its values stay within fp16's range.
        self._dtype = torch.float16 if dtype != torch.float32 and device.type == "cuda" else torch.float32
        self._normuon, self._fused = config.normuon, defaultdict(lambda: WHOLE, fused)
        self._places = {each: [torch.tensor(at, device=device) for at in each.features] for each in {*fused.values()}}
        self._exchanges: dict[ParameterRows, Exchange] = {}
        self._orthogonalize = orthogonalize

    def use_slices(self, matrices: dict[str, FlatSlice], *, partitioned: bool) -> None:
        """Learn where the matrices lie in the flat tensors. If they are `partitioned`, a rank has only its parts."""
        self._slices, self._partitioned = matrices, partitioned
        shapes = {
            name: (*part.shape[:-2], sum(map(max, self._fused[name].shapes(part.shape))))
            for name, part in matrices.items()
        }
        self._second_moments = SecondMoments(shapes, self._dims, self._device) if self._normuon else None

    @property
    def second_moments(self) -> dict[str, Tensor]:
        """NorMuon's state, by parameter."""
        return self._second_moments.values if self._second_moments else {}

    def compile(self) -> None:
        self._orthogonalize = torch.compile(orthogonalize, dynamic=False)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        with replaced(self, "param_groups", [group for group in self.param_groups if not group["orthogonalize"]]):
            super().step()
        for group in self.param_groups:
            if group["orthogonalize"] and group["params"]:
                self._step_matrices(group)

    def _step_matrices(self, group: dict[str, Any]) -> None:
        weights, gradients = group["params"], [weight.grad for weight in group["params"]]
        if (divisor := getattr(self, "grad_scale", None)) is not None:
            torch._foreach_div_(gradients, divisor)
        momenta = [moments(self, weight, group)["momentum"] for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - self._momentum)
        torch._foreach_lerp_(gradients, momenta, self._momentum)  # Nesterov's direction takes the gradient's place.
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])

        flats = set(weights)
        shapes = {name: part.shape for name, part in self._slices.items() if part.flat in flats}
        with self._second_moments.step(list(shapes)) if self._second_moments else nullcontext():
            for part, update in self._updates(shapes):
                # This size is about that of an AdamW update, whichever way round the matrix is stored.
                size = 0.2 * math.sqrt(max(part.shape[-2:]))
                part.of(part.flat).add_(update.to(part.flat.device), alpha=-group["lr"] * size)

    def _updates(self, shapes: Mapping[str, torch.Size]) -> Iterator[tuple[FlatSlice, Tensor]]:
        """This rank's part of each matrix, with its update. In each round, rank r orthogonalises stack r."""
        ranks = self._dims.ranks // self._dims.replicate
        rank, plan = self._dims.rank_in_replica, _stacks(shapes, self._fused, _STACK_ELEMENTS[self._device.type], ranks)
        for first in range(0, len(plan), ranks):
            of_round = plan[first : first + ranks]
            stacks = [[self._slices[name].rows(rows) for name, rows in pieces] for pieces in of_round]
            local = of_round[rank] if rank < len(of_round) else []
            if self._partitioned:
                yield from self._of_parts(stacks, local, of_round[0][0])
            else:
                yield from self._of_wholes(stacks, local)

    def _of_parts(
        self, stacks: list[Stack], local: list[ParameterRows], first: ParameterRows
    ) -> list[tuple[FlatSlice, Tensor]]:
        """A round on partitioned matrices. Its `first` rows name it, as DeepSpeed steps each group as the only one."""
        if first not in self._exchanges:
            self._exchanges[first] = Exchange(stacks, self._dims.replica_group(self._device.type), self._device)
        exchange = self._exchanges[first]
        directions = exchange.gather()
        return exchange.scatter(None if directions is None else self._update_for(directions, local))

    def _of_wholes(self, stacks: list[Stack], local: list[ParameterRows]) -> Iterator[tuple[FlatSlice, Tensor]]:
        """A round in which every rank has all directions, and gets the results from their owners."""
        rank = self._dims.rank
        if local:
            directions = [part.of(part.flat.grad).view(part.shape) for part in stacks[rank]]  # type: ignore[arg-type]
            result = self._update_for(torch.stack(directions), local)
        for owner, stack in enumerate(stacks):
            update = result if owner == rank else torch.empty(len(stack), *stack[0].shape, device=self._device)
            if self._dims.ranks > 1:
                dist.broadcast(update, owner)
            yield from zip(stack, update.flatten(1), strict=True)

    def _update_for(self, directions: Tensor, pieces: list[ParameterRows]) -> Tensor:
        fused, first = self._fused[pieces[0][0]], 0
        if fused is WHOLE:
            return self._of_projection(directions, pieces, first)
        for at in self._places[fused]:
            update = self._of_projection(directions.index_select(fused.axis, at), pieces, first)
            # The step is sized for the whole matrix.
            update *= math.sqrt(max(update.shape[-2:]) / max(directions.shape[-2:]))
            directions.index_copy_(fused.axis, at, update)
            first += max(update.shape[-2:])
        return directions

    def _of_projection(self, directions: Tensor, pieces: list[ParameterRows], first: int) -> Tensor:
        matrices = directions.view(-1, *directions.shape[-2:])
        matrices.copy_(self._orthogonalize(matrices, self._dtype))
        if self._second_moments:
            self._second_moments.normalize(directions, pieces, first)
        return directions


def orthogonalize(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Bring the singular values of each of a batch of matrices near 1, with matmuls in `dtype`."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalize(matrices.mT, dtype).mT
    x = (matrices / matrices.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)).to(dtype)
    # Rounding gives a Gram matrix negative eigenvalues, which grow. So it is formed anew after two iterations.
    is_wide = x.shape[-1] >= 2 * x.shape[-2]
    for iterations in (2, _ITERATIONS - 2) if is_wide else (1,) * _ITERATIONS:
        x = _newton_schulz(x, iterations)
    return x


def _newton_schulz(x: Tensor, iterations: int) -> Tensor:
    """Each iteration multiplies `x` by a polynomial in its Gram matrix. Only their product meets the wide `x`."""
    a, b, c = _NEWTON_SCHULZ
    gram = x @ x.mT
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)  # The polynomial, less `a` times the identity.
    if iterations == 1:
        return torch.baddbmm(x, factor, x, beta=a)
    product = factor + a * torch.eye(x.shape[-2], dtype=x.dtype, device=x.device)
    for _ in range(iterations - 1):
        half = torch.baddbmm(gram, gram, factor, beta=a)
        gram = torch.baddbmm(half, factor, half, beta=a)
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        product = torch.baddbmm(product, factor, product, beta=a)
    return product @ x


def _stacks(
    shapes: Mapping[str, torch.Size], fused: Mapping[str, Projections], limit: int, ranks: int
) -> list[list[ParameterRows]]:
    """The parameters in stacks that are shaped and fused alike, enough for all ranks.

    Each has at most `limit` values, or one matrix.
    """
    by_shape = defaultdict(list)
    for name, shape in shapes.items():
        # A mixture's experts are one parameter, which may be too large for one rank.
        height = max(1, limit // shape[1:].numel()) if len(shape) > 2 else shape[0]
        for first in range(0, shape[0], height):
            rows = range(first, min(first + height, shape[0]))
            by_shape[torch.Size([len(rows), *shape[1:]]), fused[name]].append((name, rows))
    stacks = []
    for (shape, _), alike in by_shape.items():
        height = max(1, min(limit // shape.numel(), -(-len(alike) // ranks)))
        stacks += [alike[first : first + height] for first in range(0, len(alike), height)]
    return stacks
