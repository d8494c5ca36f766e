"""A pipeline's stages, made from a stock model whose own forward runs on every one.

So masks, RoPE, scales and caps are the family's. In training, the blocks around a chunk are passed over. In any other
call each stage runs its blocks in turn and tells the others each result, so that the model is an ordinary one.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from framework.model.mtp import mtp_of
from framework.model.parallel.layout import Layout, SplitFacts
from framework.model.parallel.stream import changing_output, stream_in, stream_out
from framework.model.parallel.tensor import computing_with, local
from framework.model.structure import block_of, blocks_of, head_of, own_blocks, parameter_names, settings_named
from framework.system.errors import UserError
from framework.system.patching import replaced

_WRITES = re.compile(r"[a-z]\w*_|__(setitem|iadd|isub|imul|itruediv)__")


def holders_of(model: nn.Module, layout: Layout) -> dict[str, tuple[int, ...]]:
    """The stages that hold each parameter. Every stage has those that are outside the blocks and the tables."""
    stages, facts, blocks = layout.dims.pipeline, layout.facts, dict(blocks_of(model))
    embedding = layout.embedding_stages(has_mtp=bool(mtp_of(model)))
    tables = dict(zip(facts.tables, (embedding, {stages - 1}), strict=False))

    def users(name: str) -> set[int]:
        if block := block_of(name, blocks):
            return {layout.stage_of(block)}
        return tables.get(name.rpartition(".")[0], set(range(stages)))

    return {names[0]: tuple(sorted(set().union(*map(users, names)))) for names in parameter_names(model).values()}


@contextmanager
def running_only(
    model: Any, facts: SplitFacts, chunk: range, received: Tensor | None, *, embeds: bool
) -> Iterator[list[Tensor]]:
    """Within this, a call of the model runs only these blocks, on the stream that was `received`.

    The list gets their result. An embedding that is left out gives NaN, so that no use of it can go unseen.
    """
    stack, sent = model.get_submodule(facts.stack), list[Tensor]()

    def earlier(block: nn.Module, /, *arguments: Any, **named: Any) -> Any:
        like: Any = stream_in(arguments, named)
        return _as_result(block, facts, received.view(len(like), -1, *like.shape[2:]))  # type: ignore[union-attr]

    with ExitStack() as changes:

        def skip(module: nn.Module, call: Callable[..., Any]) -> None:
            changes.enter_context(replaced(module, "_call_impl", call))  # This passes over FSDP2's hooks too.

        for number, block in enumerate(stack):
            if number not in chunk:
                skip(block, partial(earlier, block) if number < chunk.start else partial(_unchanged, block, facts))
        if chunk.stop < len(stack):
            last = stack[chunk[-1]]
            changes.enter_context(last.register_forward_hook(lambda *call: sent.append(stream_out(call[2]))))
            if head := head_of(model):
                skip(head, lambda hidden: hidden[..., :1])
        if not embeds:
            table = model.get_input_embeddings()
            skip(table, lambda ids: received.new_full((*ids.shape, table.weight.shape[1]), torch.nan))  # type: ignore[union-attr]
        yield sent


def _refuse_gradient(_: Tensor) -> None:
    raise UserError("Under parallel.pipeline, a gradient passes through the blocks only in the trainer's own steps")


def _as_result(block: nn.Module, facts: SplitFacts, stream: Tensor) -> Any:
    length = facts.tuples.get(type(block).__name__.removeprefix("FSDP"))
    return (stream, *[None] * (length - 1)) if length else stream


def _unchanged(block: nn.Module, facts: SplitFacts, /, *arguments: Any, **named: Any) -> Any:
    return _as_result(block, facts, stream_in(arguments, named))


class _Absent(nn.Parameter):
    """Another stage's weight. Writing to it does nothing, so that a callback can edit all weights on every rank."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given: Any = args[0] if args else (kwargs or {}).get("tensor")  # As torch.nn.init names it.
        if isinstance(given, cls) and _WRITES.fullmatch(function.__name__):
            return given
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
            is_alias = isinstance(given, cls) and isinstance(result, Tensor) and result is not given
            return cls(result, False) if is_alias and result.data_ptr() == given.data_ptr() else result


class Stage:
    """Leaves a meta model with this stage's weights. The others keep their names and shapes, as one NaN each."""

    stream: Tensor
    """The size and the type that the stream between the chunks had in the last call outside training."""

    def __init__(self, model: Any, layout: Layout, dtype: torch.dtype, device: torch.device) -> None:
        self._model, self._layout, self._device, self._is_training = model, layout, device, False
        self.group, own = layout.dims.pipeline_group(device.type), layout.dims.stage
        self.holders, names = holders_of(model, layout), parameter_names(model)
        for table in map(model.get_submodule, layout.facts.tables):
            own_names = {leaf: names[each][0] for leaf, each in table.named_parameters(recurse=False)}
            loans = {
                leaf: (self.holders[name][0], local(model.get_parameter(name)).shape)
                for leaf, name in own_names.items()
                if len(self.holders[name]) < layout.dims.pipeline
            }
            table.forward = partial(self._with_lent_weights, table, table.forward, loans)
        self.absent: set[nn.Parameter] = set()
        for parameter, aliases in names.items():
            if own not in self.holders[aliases[0]]:
                nothing = torch.full((), torch.nan, dtype=dtype, device=device).expand(parameter.shape)
                self.absent.add(placeholder := _Absent(nothing, parameter.requires_grad))
                for owner, _, leaf in (alias.rpartition(".") for alias in aliases):
                    setattr(model.get_submodule(owner), leaf, placeholder)
        for name, block in blocks_of(model):
            if layout.stage_of(name) != own:
                block.is_elsewhere, block.forward = True, partial(_unchanged, block, layout.facts)  # type: ignore[assignment]
        self._relay_blocks()

    def _relay_blocks(self) -> None:
        model, layout = self._model, self._layout
        stack, generate = model.get_submodule(layout.facts.stack), getattr(model, "generate", None)
        model.register_forward_pre_hook(self._before_call, with_kwargs=True)
        stack[0].register_forward_pre_hook(self._note_stream, with_kwargs=True)
        for number, block in enumerate(stack):
            block.register_forward_hook(partial(self._relay, layout.stage_of(f"{layout.facts.stack}.{number}")))
        if generate:  # A stage's cache would lack the first layer, from which transformers reads its length.
            model.generate = lambda *arguments, **named: generate(*arguments, **named | {"use_cache": False})

    def _before_call(self, _model: nn.Module, arguments: Any, named: dict[str, Any]) -> Any:
        if named.get("past_key_values") is not None or named.get("cache") is not None:
            raise UserError("Under parallel.pipeline the model keeps no cache. Call it with whole rows, or generate.")
        if named.get("output_attentions"):
            raise UserError("Under parallel.pipeline a rank sees only its own blocks' attention. Use an export for it.")
        return arguments, named | {"use_cache": False}

    def _note_stream(self, _block: nn.Module, arguments: Any, named: dict[str, Any]) -> None:
        if not self._is_training:
            dtype = torch.float32 if settings_named(self._model, ["residual_in_fp32"]) else None
            self.stream = torch.empty_like(stream_in(arguments, named), dtype=dtype, device="meta")

    def _relay(self, source: int, _block: nn.Module, _inputs: Any, result: Any) -> Any:
        def shared(stream: Tensor) -> Tensor:
            stream = self._broadcast(stream.to(self.stream.dtype, copy=True).contiguous(), source)
            if stream.requires_grad:
                stream.register_hook(_refuse_gradient)
            return stream

        return None if self._is_training else changing_output(shared, result)

    def _with_lent_weights(
        self, table: nn.Module, forward: Callable[..., Any], loans: dict[str, tuple[int, torch.Size]], values: Tensor
    ) -> Any:
        """`loans` has a stage that holds each of the weights that some lack, and the shape of this rank's part."""

        def lent(name: str, parameter: Tensor) -> Tensor:
            if name not in loans:
                return parameter
            source, shape = loans[name]
            if parameter in self.absent:
                parameter = parameter.new_empty(shape, requires_grad=parameter.requires_grad)
            return self._broadcast(local(parameter), source)

        if self._is_training:
            return forward(values)
        with computing_with(table, lent):
            return forward(values)

    def _broadcast(self, values: Tensor, source: int) -> Tensor:
        dist.broadcast(values.detach(), group=self.group, group_src=source)
        return values

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Within this, a block's error is raised at the end of the model's call, and on every stage.

        A kernel may fail its check in one stage's blocks alone, and the others would wait for that stage for ever.
        """
        errors: list[Exception] = []

        def attempt(block: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
            try:
                return forward(*arguments, **named)
            except Exception as error:  # noqa: BLE001 - It is raised below.
                errors.append(error)
                return _unchanged(block, self._layout.facts, *arguments, **named)

        def agree(*_: object) -> None:
            dist.all_reduce(failures := torch.full((), len(errors), device=self._device), group=self.group)
            own, errors[:] = errors[:1], []
            if own or failures.item():
                raise own[0] if own else RuntimeError("it fails on another stage of the pipeline")

        with ExitStack() as changes:
            changes.enter_context(self._model.register_forward_hook(agree))
            for block in own_blocks(self._model):
                changes.enter_context(replaced(block, "forward", partial(attempt, block, block.forward)))
            yield

    @contextmanager
    def running(self, chunk: int, received: Tensor | None) -> Iterator[list[Tensor]]:
        """Within this, a call of the model is the training pass of one of this stage's chunks."""
        model, layout = self._model, self._layout
        embeds = layout.embeds(chunk, has_mtp=bool(mtp_of(model)))
        with (
            replaced(self, "_is_training", True),
            running_only(model, layout.facts, layout.chunks[chunk], received, embeds=embeds) as sent,
        ):
            yield sent
