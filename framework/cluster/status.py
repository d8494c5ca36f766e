"""Whether a run is going on, from three witnesses: its scheduler, its heartbeat, and its own last word."""

import logging
import socket
import time
from dataclasses import dataclass
from pathlib import Path

from framework.cluster import lease
from framework.cluster.schedulers import Standing, Ticket
from framework.errors import RunError
from framework.files import changed_at, exists
from framework.folder import RunFolder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Condition:
    state: str | None
    """running, queued, stopped, failed or finished. None if no job has ever come."""
    reason: str | None = None
    job: str | None = None


def condition_of(folder: RunFolder) -> Condition:
    ticket, said = Ticket.read(folder.path), folder.read_status()
    noted, spoken = changed_at(Ticket.path(folder.path)), changed_at(folder.status_file)
    standing = _ask(ticket) if ticket and ticket.state != "finished" else None
    if ticket and standing and standing.is_waiting:
        reasons = (
            ticket.reason and f"again because {ticket.reason}",
            standing.reason and f"waiting on {standing.reason}",
        )
        return Condition("queued", "; ".join(filter(None, reasons)) or None, ticket.id)
    if ticket and standing and standing.is_running:
        return Condition("running", "starting or ending" if noted > spoken else None, ticket.id)
    has_ended = ticket is not None and ticket.state in ("stopped", "failed", "finished")
    if _has_heartbeat(folder.lease, since=noted if has_ended else 0):
        return Condition("running")
    if said.get("state") in (None, "running") and exists(folder.final):  # A job that goes on moves it away first.
        return Condition("finished")
    if ticket and noted > spoken and said.get("state") != "finished":
        return _by_ticket(ticket, standing)
    if said.get("state") == "running":
        return Condition("failed", "it was killed, or lost its node")
    if "state" not in said and exists(folder.config):
        return Condition("stopped", f"why is not known, since {folder.status_file.name} is damaged or gone")
    return Condition(said.get("state"), said.get("reason"))


def _ask(ticket: Ticket) -> Standing | None:
    try:
        return ticket.standing()
    except RunError as error:
        log.warning("What is known of job %s may be out of date. %s", ticket.id, error)
        return None


def _by_ticket(ticket: Ticket, standing: Standing | None) -> Condition:
    """For when the ranks have said nothing since the ticket was written."""
    if standing is None or ticket.state not in ("queued", "running"):
        return Condition(ticket.state, ticket.reason, ticket.id)
    if standing.state == "CANCELLED" and standing.reason == "DependencyNeverSatisfied":
        return Condition("failed", "tokenizing failed: its job's output, in the run's folder, says why", ticket.id)
    if standing.state == "CANCELLED":
        return Condition("stopped", "the job was cancelled", ticket.id)
    return Condition("failed", "the job ended before it trained: it was cancelled, or its output says why", ticket.id)


def _has_heartbeat(path: Path, since: float) -> bool:
    """Quicker than taking the lease would be, since nothing is lost if this is wrong for some seconds."""
    if not (owner := lease.owner_of(path)):
        return False
    if owner["host"] == socket.gethostname():
        return lease.is_alive(path, owner)
    beat = lease.last_beat(path)
    if beat > since and abs(time.time() - beat) < lease.SILENCE_SECONDS:
        return True
    time.sleep(1.5 * lease.BEAT_SECONDS)  # The hosts' clocks may differ.
    return lease.last_beat(path) > beat
