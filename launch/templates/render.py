"""Writes the scripts in launch/ from the templates of `pretrain submit`. Run it after editing a template."""

from pathlib import Path

import jinja2

from framework.cluster.submit import TEMPLATES, Request

_HERE = Path(__file__).parent
_USAGE = {
    "hostfile": """\
# Trains on the hosts of a hostfile, over ssh. Each host needs this folder and this Python at the same paths.
#
#   launch/hostfile.sh HOSTFILE [CONFIG] [key=value ...]
#
# A line of the hostfile is `name slots=N`, with a slot for each GPU. Ctrl-C saves and stops.
""",
    "slurm": """\
# Trains to the end, across time limits, preemptions and crashes. `pretrain submit` writes the same script.
#
#   sbatch launch/slurm.sh [CONFIG] [key=value ...]
#
""",
    "pbs": """\
# Trains until run.time_limit, which must be shorter than the walltime. Submit it again to resume.
# `pretrain submit` writes the same script. Replace `demo` with your config, and then run:
#
#   qsub launch/pbs.sh
#
""",
    "lsf": """\
# Trains until run.time_limit, which must be shorter than the run limit. Submit it again to resume.
# `pretrain submit` writes the same script. Replace `demo` with your config, and then run:
#
#   bsub <launch/lsf.sh
#
""",
}
_SUBMITTED_FROM = {"pbs": "${PBS_O_WORKDIR:-$PWD}", "lsf": "${LS_SUBCWD:-$PWD}"}


def examples() -> dict[str, str]:
    """The text of each script, by its file name."""
    loader = jinja2.FileSystemLoader([_HERE, _HERE.parents[1] / "framework/cluster/templates"])
    template = TEMPLATES.overlay(loader=loader).get_template("example.sh.jinja")
    scripts = {}
    for kind, usage in _USAGE.items():
        arguments = ("demo", "run.time_limit=23.8h") if kind in ("pbs", "lsf") else ("demo",)
        scripts[f"{kind}.sh"] = template.render(
            script=f"{kind}.sh.jinja",
            job=Request("pretrain", arguments, nodes=2, gpus=8, seconds=24 * 3600),
            usage=usage,
            directory=_SUBMITTED_FROM.get(kind, "$PWD"),
            reads_hostfile=kind == "hostfile",
        )
    return scripts


if __name__ == "__main__":
    for name, script in examples().items():
        (path := _HERE.with_name(name)).write_text(script, encoding="utf-8")
        path.chmod(0o755)
