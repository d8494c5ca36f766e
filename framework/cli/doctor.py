"""`pretrain doctor`."""

import typer

from framework.cli.arguments import AsJson, ConfigArguments
from framework.cli.output import library_output_to_stderr, say
from framework.cli.ranks import LocalRank, Nproc, config_of_rank


def doctor(
    arguments: ConfigArguments = None, nproc: Nproc = None, as_json: AsJson = False, local_rank: LocalRank = None
) -> None:
    """Tell whether a job would work on these nodes. It starts no run."""
    del local_rank
    config = config_of_rank(["doctor", "--json"] if as_json else ["doctor"], arguments or [], nproc)

    from framework.doctor.examine import examine
    from framework.doctor.findings import as_json_text, as_text
    from framework.engine.fsdp_options import with_launchers_layout

    with library_output_to_stderr():
        diagnosis = examine(with_launchers_layout(config))
    if diagnosis.world.is_rank0:  # A launcher would end this rank as soon as another one failed.
        say(as_json_text(diagnosis) if as_json else as_text(diagnosis))
        raise typer.Exit(0 if diagnosis.ok else 1)
