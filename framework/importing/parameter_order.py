"""Which parameter each entry of an optimizer's state belongs to. torch saves their numbers, and rarely their names.

A group lists its parameters in the model's order, so the shapes of the moments usually tell.
"""

from collections.abc import Iterator, Mapping, Sequence

from torch import nn

from framework.system.errors import UserError

Shape = tuple[int, ...]
Groups = Sequence[Sequence[Shape | None]]
"""The shapes in each group. A parameter that never had a gradient has no moments, and so None."""
Names = tuple[tuple[str, ...], ...]

_MOST_STATES = 10_000
_ADVICE = (
    "Build the optimizer from (name, parameter) pairs, as in AdamW(model.named_parameters()), load its state, and "
    "save it again. It then holds the names."
)


def name_parameters(groups: Groups, shapes: Mapping[str, Shape], model: nn.Module) -> Names:
    """`shapes` are of the optimizer's parameters, in the model's order. It refuses rather than guess."""
    ways = _assignments(groups, shapes)
    if not ways:
        raise UserError(f"The optimizer's moments do not follow the order of the model's parameters. {_ADVICE}")
    if len(ways) > 1:
        ways = list({split for split in _usual_splits(shapes, model) if _fits(split, groups, shapes)})
    if len(ways) != 1:
        raise UserError(f"The shapes do not tell which parameters are in which of the optimizer's groups. {_ADVICE}")
    return ways[0]


def _assignments(groups: Groups, shapes: Mapping[str, Shape]) -> list[Names]:
    """The ways to assign the parameters to the groups, in order. If there are more than two, it gives only some."""
    ways: dict[tuple[int, ...], list[Names]] = {(0,) * len(groups): [((),) * len(groups)]}
    for name, shape in shapes.items():
        before, ways = ways, {}
        for counts, partial in before.items():
            for index, (group, count) in enumerate(zip(groups, counts, strict=True)):
                if count < len(group) and group[count] in (shape, None):
                    found = ways.setdefault((*counts[:index], count + 1, *counts[index + 1 :]), [])
                    found += [
                        (*way[:index], (*way[index], name), *way[index + 1 :]) for way in partial[: 2 - len(found)]
                    ]
        if len(ways) > _MOST_STATES:
            break
    return [way for partial in ways.values() for way in partial]


def _usual_splits(shapes: Mapping[str, Shape], model: nn.Module) -> Iterator[Names]:
    """The Trainer's two groups, nanoGPT's, and those of transformers' example scripts, in either order."""
    from transformers import Trainer

    decaying = [set(Trainer.get_decay_parameter_names(None, model)), {n for n in shapes if len(shapes[n]) > 1}]
    for norm in ("LayerNorm.weight", "layer_norm.weight"):
        decaying.append({name for name in shapes if "bias" not in name and norm not in name})
    for names in decaying:
        split = tuple(name for name in shapes if name in names), tuple(name for name in shapes if name not in names)
        yield from (split, split[::-1])


def _fits(split: Names, groups: Groups, shapes: Mapping[str, Shape]) -> bool:
    return list(map(len, split)) == list(map(len, groups)) and all(
        shape in (shapes[name], None)
        for names, group in zip(split, groups, strict=True)
        for name, shape in zip(names, group, strict=True)
    )
