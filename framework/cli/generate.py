"""`pretrain generate`."""

import sys
from typing import Annotated

import typer

from framework.cli.arguments import Model, Overrides, refuse_bare_words
from framework.cli.output import library_output_to_stderr
from framework.system.errors import UserError
from framework.system.logs import escape_control_chars

Prompt = Annotated[str, typer.Option(metavar="TEXT", help="The text to continue; - reads it from standard input.")]
Suffix = Annotated[str | None, typer.Option(metavar="TEXT", help="Generate the text between the prompt and this.")]
MaxNewTokens = Annotated[int, typer.Option(min=1, metavar="N", help="The most tokens to generate.")]
Temperature = Annotated[float, typer.Option(min=0, metavar="T", help="0 is greedy. Above 0, tokens are sampled.")]
TopP = Annotated[float | None, typer.Option(metavar="P", help="Nucleus sampling with this probability mass.")]
Seed = Annotated[int, typer.Option(metavar="N", help="The seed for sampling.")]


def generate(
    model: Model,
    overrides: Overrides = None,
    prompt: Prompt = "",
    suffix: Suffix = None,
    max_new_tokens: MaxNewTokens = 64,
    temperature: Temperature = 0.0,
    top_p: TopP = None,
    seed: Seed = 0,
) -> None:
    """Continue a prompt, or fill in the middle before a suffix."""
    if top_p is not None and not (0 < top_p <= 1 and temperature):
        raise UserError("--top-p must be above 0 and up to 1, and needs a --temperature above 0")
    if not 0 <= temperature < float("inf"):
        raise UserError(f"--temperature is {temperature}: give a number, such as 0.8")
    refuse_bare_words(overrides, "If it is the prompt, put --prompt before it.")
    prompt = sys.stdin.read() if prompt == "-" else prompt

    from framework.config.schema import Generation
    from framework.inference.generate import complete

    # Without `top_k=0`, transformers samples among 50 tokens.
    sampling = {"do_sample": True, "temperature": temperature, "top_p": top_p, "top_k": 0} if temperature else {}
    settings = Generation.model_validate({"max_new_tokens": max_new_tokens, **sampling})
    with library_output_to_stderr():
        text = prompt + complete(model, overrides or [], prompt, suffix, settings, seed) + (suffix or "")
    print(escape_control_chars(text) if sys.stdout.isatty() else text)
