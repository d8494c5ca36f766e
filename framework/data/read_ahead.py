"""Fetch a rank's rows from a server long before their steps, with one request for each run of adjacent rows."""

import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue

from framework.data.rows import Address, Row

HORIZON_TOKENS, HORIZON_ROWS = 1 << 26, 1 << 16
"""How far a rank looks ahead. It holds no rows beyond that, which bounds its memory."""
_LEAD = 1 / 8
"""A row is requested once it is within this share of the horizon."""
_GAP, _DENSITY = 6, 0.6
"""In a mixture a lane's rows go to several ranks. A request skips so many rows, if it still needs this share."""
_THREADS, _REQUEST_TOKENS = 16, 1 << 19
_Addresses = Callable[[int], Sequence[Address]]
"""Gives this rank's rows of a step."""
_Request = tuple[Address, list[int], Future[list[Row]]]


class ReadAhead:
    """It fetches little more than the rows that this rank needs, whatever the number of ranks."""

    def __init__(self, last_step: int) -> None:
        self._last_step = last_step
        self._near, self._far = deque[Sequence[Address]](), deque[Sequence[Address]]()
        """The coming steps whose rows are requested, and then the rest up to the horizon."""
        self._step = self._rows = self._tokens = 0
        self._uses: Counter[Address] = Counter()
        self._requested: dict[Address, tuple[Future[list[Row]], int]] = {}
        self._lock, self._queue = threading.Lock(), SimpleQueue[_Request | None]()
        has_ended = threading.Event()
        weakref.finalize(self, _end, self._queue, has_ended)
        for _ in range(_THREADS):  # An executor's threads would keep a failed process from exiting.
            threading.Thread(target=_serve, args=(self._queue, has_ended), daemon=True).start()

    def rows(self, step: int, addresses_of: _Addresses) -> list[Row]:
        with self._lock:
            if not 0 <= step - self._step < len(self._near):
                for each in (self._near, self._far, self._uses, self._requested):
                    each.clear()
                self._step, self._rows, self._tokens = step, 0, 0
            while self._step <= step:
                self._look_ahead(addresses_of)
                requests = [(address, *self._take(address)) for address in self._near.popleft()]
                self._step += 1
        # An outage that a request has met long ago may be over by now.
        return [
            layout.row(*row) if future.exception() else future.result()[at] for (layout, *row), future, at in requests
        ]

    def _look_ahead(self, addresses_of: _Addresses) -> None:
        while not (count := len(self._near) + len(self._far)) or (
            self._step + count <= self._last_step and self._rows < HORIZON_ROWS and self._tokens < HORIZON_TOKENS
        ):
            self._far.append(addresses := addresses_of(self._step + count))
            self._uses.update(addresses)
            self._rows += len(addresses)
            self._tokens += sum(address.layout.seq_len for address in addresses)
        while self._far and len(self._near) <= max(2, _LEAD * count):
            self._near.append(addresses := self._far.popleft())
            for address in addresses:
                self._request(address)

    def _request(self, address: Address) -> None:
        """Request a row, with as many after it as can come in a range that is mostly needed."""
        if address in self._requested:
            return
        rows, count = [address.row], 1
        for row in range(address.row + 1, address.row + _REQUEST_TOKENS // address.layout.seq_len):
            if row - rows[-1] > _GAP + 1 or (other := address._replace(row=row)) in self._requested:
                break
            if other in self._uses:
                rows.append(row)
                count = len(rows) if len(rows) >= _DENSITY * (row + 1 - address.row) else count
        self._queue.put((address, rows[:count], future := Future[list[Row]]()))
        self._requested |= {address._replace(row=row): (future, index) for index, row in enumerate(rows[:count])}

    def _take(self, address: Address) -> tuple[Future[list[Row]], int]:
        self._rows, self._tokens = self._rows - 1, self._tokens - address.layout.seq_len
        self._uses[address] -= 1
        if self._uses[address]:
            return self._requested[address]
        del self._uses[address]
        return self._requested.pop(address)


def _serve(queue: SimpleQueue[_Request | None], has_ended: threading.Event) -> None:
    while (request := queue.get()) and not has_ended.is_set():
        (layout, _, shift), rows, future = request
        try:
            future.set_result(layout.rows(rows, shift))
        except Exception as error:  # noqa: BLE001 - The step that needs the row asks again.
            future.set_exception(error)


def _end(queue: SimpleQueue[_Request | None], has_ended: threading.Event) -> None:
    has_ended.set()
    for _ in range(_THREADS):
        queue.put(None)
