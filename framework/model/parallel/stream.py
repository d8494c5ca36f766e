"""The residual stream, as a stock model's blocks and their parts take it and give it back."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def stream_in(arguments: tuple[Any, ...], named: dict[str, Any]) -> Tensor:
    return arguments[0] if arguments else named["hidden_states"]


def stream_out(result: Any) -> Tensor:
    return result[0] if isinstance(result, tuple | list) else result


def changing_input(change: Callable[[Tensor], Tensor], arguments: tuple[Any, ...], named: dict[str, Any]) -> Arguments:
    stream = change(stream_in(arguments, named))
    return ((stream, *arguments[1:]), named) if arguments else ((), named | {"hidden_states": stream})


def changing_output(change: Callable[[Tensor], Tensor], result: Any) -> Any:
    stream = change(stream_out(result))
    return (stream, *result[1:]) if isinstance(result, tuple | list) else stream
