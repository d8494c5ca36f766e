"""`pretrain plan`."""

from typing import Annotated

import typer

from framework.cli.arguments import ConfigArguments, config_from
from framework.cli.output import library_output_to_stderr, say
from framework.system.errors import UserError

Gpus = Annotated[int | None, typer.Option(min=1, metavar="N", help="The ranks over all nodes.")]
GpuType = Annotated[str | None, typer.Option(metavar="T", help="Such as H100 or A100-80GB. By default this machine.")]
Mfu = Annotated[float, typer.Option(metavar="SHARE", help="The share of the peak FLOP/s that the hours assume.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the figures as JSON, with sizes in bytes.")]


def plan(
    arguments: ConfigArguments = None,
    gpus: Gpus = None,
    gpu_type: GpuType = None,
    mfu: Mfu = 0.4,
    as_json: AsJson = False,
) -> None:
    """Tell whether a run fits, how long it takes and what it sees."""
    if not 0 < mfu <= 1:
        raise UserError(f"--mfu is {mfu:g}: give a share above 0 and up to 1, such as 0.4")
    config = config_from(arguments)

    from framework.engine.hardware import Hardware
    from framework.planning.plan import forecast
    from framework.planning.render import as_json_text, as_text

    with library_output_to_stderr():
        hardware = Hardware.of_this_machine(gpus) if gpu_type is None else Hardware.of_gpu_type(gpu_type, gpus or 1)
        made = forecast(config, hardware, mfu)
    say(as_json_text(made) if as_json else as_text(made, config))
