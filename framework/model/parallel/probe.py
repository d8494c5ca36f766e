"""Finding out, on a miniature in one process, how a model may be split. `check_split` then tries the split itself."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from framework.config.schema import Lora
from framework.model.facts import ProbeInputs
from framework.model.loss.model_call import ModelCall
from framework.model.loss.model_with_loss import ModelWithLoss
from framework.model.miniature import VOCABULARY, try_in_miniature
from framework.model.parallel.layout import SplitFacts
from framework.model.parallel.plans import tensor_plan
from framework.model.parallel.stages import running_only
from framework.model.parallel.stream import stream_out
from framework.model.parallel.tensor import Tokens, parts_with_matrices, split_tokens
from framework.model.structure import blocks_of, head_of, is_stock, parameter_names
from framework.system.errors import first_line, is_out_of_memory
from framework.system.patching import replaced
from framework.system.seeds import restoring_generators, seed_everything

Logits = Callable[[], Tensor]


def probe_splitting(meta_model: nn.Module, lora: Lora | None) -> SplitFacts:
    """The facts are the same on every rank. A user's own code gets the cautious ones wherever it might look inside."""
    if not isinstance(meta_model, PreTrainedModel):
        return SplitFacts()
    inputs = ProbeInputs(VOCABULARY, 17, torch.device("cpu"))

    def facts_of(model: nn.Module) -> SplitFacts:
        def logits() -> Tensor:
            seed_everything("probe")
            return ModelCall.of(model)(inputs.batch()).logits

        with torch.no_grad(), closing(ModelWithLoss(model)) as module:
            module.configure(module.loss_config)
            facts = _cutting(model, logits, _tables(model, logits) if is_stock(meta_model) else ())
            if not (facts.stack and is_stock(meta_model)):
                return facts
            layers = [layer for layer in model.get_submodule(facts.stack).modules() if type(layer) is nn.Linear]
            facts = replace(facts, calls_layers=_are_only_called(layers, logits))
            return replace(facts, last_layers=_last_layers(model.train(), facts, logits))

    with restoring_generators(inputs.device):
        found = try_in_miniature(facts_of, meta_model, lora, seq_len=inputs.seq_len)
    if isinstance(found, str):
        return SplitFacts(uncuttable=f"no small copy of it can be tried ({found})")
    kinds = [type(meta_model.get_submodule(name)) for name in found.tables]  # New tokens under LoRA wrap them.
    return found if not kinds or _are_plain(*kinds) else replace(found, tables=())


def _fault(trial: Callable[[], Tensor], expected: Tensor) -> str | None:
    try:
        found = trial()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"{type(error).__name__}: {first_line(error)}"
    is_equal = found.shape == expected.shape and torch.dist(found, expected) <= 1e-4 * expected.norm()
    return None if is_equal else "it gives other values"


def _are_plain(embedding: type, head: type) -> bool:
    return issubclass(embedding, nn.Embedding) and head is nn.Linear


def _tables(model: Any, logits: Logits) -> tuple[str, ...]:
    tables: list[Any] = [model.get_input_embeddings(), head_of(model)]
    if not _are_plain(*map(type, tables)) or any(tables[0].children()) or len([*tables[0].parameters()]) > 1:
        return ()
    names = {module: name for name, module in model.named_modules()}
    owners = {alias.rpartition(".")[0] for table in tables for alias in parameter_names(model)[table.weight]}
    return tuple(names[table] for table in tables) if len(owners) <= 2 and _are_only_called(tables, logits) else ()


def _are_only_called(layers: list[Any], logits: Logits) -> bool:
    with _Readers([layer.weight for layer in layers]) as readers, ExitStack() as changes:
        for layer in layers:
            changes.enter_context(replaced(layer, "forward", partial(readers.excusing, layer.forward)))
        logits()
    return not readers.found


class _Readers(TorchFunctionMode):
    """Notes whether anything reads these weights, or their type, which differs while they are sharded."""

    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        self._weights, self.found = {*map(id, weights)}, False

    def excusing(self, function: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        with replaced(self, "_weights", ()):
            return function(values)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not isinstance(result, torch.device):
            self.found |= any(id(leaf) in self._weights for leaf in tree_leaves((args, kwargs)))
        return result


def _cutting(model: Any, logits: Logits, tables: tuple[str, ...]) -> SplitFacts:
    """Run each block as a chunk of its own. It must give what it gave in the whole model."""
    calls: list[tuple[str, Any, Tensor]] = []

    def note(name: str, _block: nn.Module, _inputs: Any, result: Any) -> None:
        calls.append((name, result, stream_out(result).clone()))

    with ExitStack() as hooks:
        for name, block in blocks_of(model):
            hooks.enter_context(block.register_forward_hook(partial(note, name)))
        expected = logits()
    stack, names = calls[0][0].rpartition(".")[0] if calls else "", [name for name, *_ in calls]
    if not calls or names != [f"{stack}.{number}" for number in range(len(model.get_submodule(stack)))]:
        return SplitFacts(tables=tables, uncuttable="its blocks are not one list of which each runs once")
    results = {type(model.get_submodule(name)).__name__: result for name, result, _ in calls}
    facts = SplitFacts(stack, {k: len(each) for k, each in results.items() if isinstance(each, tuple | list)}, tables)
    streams = [None, *(stream for *_, stream in calls[:-1]), expected]

    def alone(number: int, *, embeds: bool) -> Tensor:
        received = None if (stream := streams[number]) is None else stream.flatten().clone()
        with running_only(model, facts, range(number, number + 1), received, embeds=embeds or not number) as sent:
            final = logits()
        return sent[0] if sent else final

    for embeds in (False, True) if tables else (True,):
        faults = (_fault(partial(alone, number, embeds=embeds), each) for number, each in enumerate(streams[1:]))  # type: ignore[arg-type]
        if not (fault := next(filter(None, faults), None)):
            return replace(facts, rereads_embedding=embeds, uncuttable=None)
    return replace(facts, uncuttable=f"its blocks pass each other more than the hidden states ({fault})")


class _Shuffled(Tokens):
    """Stands in for a split: a rank's own tokens are all of them, in another order and in longer rows."""

    def own(self, stream: Tensor) -> Tensor:
        return torch.cat([stream.flip(0, 1), stream[:, :1]], 1)

    def whole(self, stream: Tensor) -> Tensor:
        return stream[:, :-1].flip(0, 1)


def _last_layers(model: Any, facts: SplitFacts, logits: Logits) -> tuple[str, ...]:
    """Find the layers whose sum a part of a block returns as it is, and try the blocks on moved tokens.

    Dropout between the parts fails this trial, as it should: every rank would drop the same places of its tokens.
    """
    stack, styles, ends = list(model.get_submodule(facts.stack)), tensor_plan(model), dict[str, bool]()
    layers = {
        layer: name
        for number, block in enumerate(stack)
        for name, layer in block.named_modules()
        if styles.get(f"{facts.stack}.{number}.{name}", "").startswith("rowwise")
    }
    sums: dict[str, Tensor] = {}

    def after_part(_part: nn.Module, _inputs: Any, result: Any) -> None:
        ends.update({name: ends.get(name, True) and total is stream_out(result) for name, total in sums.items()})
        sums.clear()

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda own, _, total: sums.update({layers[own]: total})))
        for part in (part for block in stack for part in parts_with_matrices(block)):
            hooks.enter_context(part.register_forward_hook(after_part))
        expected = logits()
    last, tokens = tuple(name for name in ends if ends[name] and "." in name), _Shuffled(None, are_split=True)  # type: ignore[arg-type]
    with split_tokens(stack, tokens) as changes:
        for layer in (layer for layer in layers if layers[layer] in last):
            changes.enter_context(layer.register_forward_hook(lambda _, __, total: tokens.own(total)))
        return () if _fault(logits, expected) else last
