"""Reading each scheduler's answers, with stand-ins for its commands."""

import pytest
from lab import script

from framework.cluster.schedulers import SCHEDULERS, SchedulerState
from framework.cluster.submit import Request, render


@pytest.mark.parametrize("name", SCHEDULERS)
def test_every_scheduler_has_a_job_script(name):
    assert "-m framework" in render(name, Request("job", ("demo",), nodes=1))


@pytest.mark.parametrize(
    ("name", "body", "expected"),
    [
        ("slurm", "echo 'RUNNING     N/A     None    '", SchedulerState("RUNNING")),
        ("slurm", "echo 'PENDING   N/A   launch failed   '", SchedulerState("PENDING", "launch failed")),
        ("slurm", "echo 'RUNNING   2026-01-02T03:04:05   None'", SchedulerState("RUNNING", preempted=True)),
        ("slurm", "true", SchedulerState()),
        ("pbs", "echo 'Job Id: 7'; echo '    job_state = R'", SchedulerState("R")),
        ("pbs", "echo 'qstat: Unknown Job Id 7' >&2; exit 153", SchedulerState()),
        ("pbs", "echo 'qstat: 7 Job has finished, use -x' >&2; exit 35", SchedulerState()),
        ("lsf", "echo PEND", SchedulerState("PEND")),
        ("lsf", "echo 'Job <7> is not found' >&2; exit 255", SchedulerState()),
    ],
)
def test_a_query_gives_the_jobs_state_or_nothing_for_an_unknown_job(fake_bin, name, body, expected):
    script(fake_bin / SCHEDULERS[name].query_command.split()[0], body)
    assert SCHEDULERS[name].query("7") == expected
