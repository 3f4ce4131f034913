"""A thread with gloo connections of its own, for messages whose sizes vary.

gloo never ends the wait for a message that was half sent when its peer died. So a large message is
waited for only once a small one, which followed it, has shown that it is complete.
"""

import contextlib
import itertools
import queue
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .connection import first_line, gloo_in, try_gloo
from .groups import fresh_store, timeout_of

_T = TypeVar("_T")
_Tasks = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
# A thread that is still inside a call when Python shuts down would crash the process.
_SECONDS_TO_STOP = 2
_TAG, _UNUSED_TAG = 0, 1


def connect_gloo(group: dist.ProcessGroup, purpose: str) -> tuple[Any, dist.Store]:
    """Collective. Returns new gloo connections, and a fresh store.

    Raises DistNetworkError on all ranks unless they reach them all.
    """
    store, rank, size = fresh_store(group), group.rank(), group.size()

    def connect(timeout: timedelta) -> Any:
        gloo: Any = gloo_in(dist.PrefixStore("gloo", store), rank, size, timeout)
        gloo.barrier().wait()
        return gloo

    gloo, problem = try_gloo(store, rank, size, connect)
    if problem:
        raise dist.DistNetworkError(f"cgx: {purpose} {problem}")
    return gloo, store


class _Connections:
    """With the messages that are under way on them."""

    def __init__(self, group: dist.ProcessGroup, title: str) -> None:
        self._gloo, self.store = connect_gloo(group, title)
        self._title, self._timeout, self._rank = title, timeout_of(group), dist.get_rank()
        self._global_ranks = dist.get_process_group_ranks(group)
        self.peers = [rank for rank in range(group.size()) if rank != group.rank()]
        self.sends: list[tuple[int, dist.Work]] = []
        self.receives: list[tuple[int, dist.Work]] = []

    def post(self, outbox: Mapping[int, Tensor], inbox: Mapping[int, Tensor]) -> None:
        for works, start, messages in (
            (self.receives, self._gloo.recv, inbox),
            (self.sends, self._gloo.send, outbox),
        ):
            for peer, message in messages.items():
                with self._blaming(peer):
                    works.append((peer, start([message], peer, _TAG)))

    def wait(self, works: list[tuple[int, dist.Work]]) -> None:
        """For the latest first."""
        for peer, work in reversed(works):
            with self._blaming(peer):
                work.wait(self._timeout)
        works.clear()

    def fail(self, error: Exception) -> Exception:
        """Ends the peers' waits. Returns the error of the rank that failed first, if it can."""
        own = str(error) or repr(error)
        if not isinstance(error, dist.DistBackendError):
            own = f"cgx: {self._title} failed on rank {self._rank}: {own}"
        first = [own]

        def ask() -> None:
            with contextlib.suppress(RuntimeError):
                first[0] = self.store.compare_set("failure", "", own).decode()

        asking = threading.Thread(target=ask, daemon=True)  # the store's host may be frozen
        asking.start()
        asking.join(_SECONDS_TO_STOP)
        self.close()
        return error if first[0] == own else dist.DistBackendError(first[0])

    def close(self) -> None:
        """gloo has no abort, but a wait that times out closes all connections."""
        for peer in self.peers:
            with contextlib.suppress(RuntimeError):
                nothing = [torch.empty(1, device="cpu")]
                self._gloo.recv(nothing, peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    @contextlib.contextmanager
    def _blaming(self, peer: int) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise dist.DistBackendError(
                f"cgx: {self._title} got no answer from rank {self._global_ranks[peer]}, which has "
                f"died, left or not made the same call: see its log ({first_line(error)})"
            ) from error


def _serve(tasks: _Tasks, connections: _Connections) -> None:
    failure = ""
    while entry := tasks.get():
        task, result = entry
        if failure:
            result.set_exception(dist.DistBackendError(f"cgx: an earlier call failed: {failure}"))
        else:
            try:
                value = task()
                connections.wait(connections.sends)
                result.set_result(value)
            except Exception as error:
                result.set_exception(connections.fail(error))
                failure = str(result.exception()) or repr(error)
        del entry, task, result  # they hold the channel


def _stop(tasks: _Tasks, thread: threading.Thread, connections: _Connections) -> None:
    tasks.put(None)
    if thread is not threading.current_thread():
        thread.join(_SECONDS_TO_STOP)
        if thread.is_alive():
            connections.close()
            thread.join(_SECONDS_TO_STOP)


class Channel:
    """Making it is collective. Only its tasks may communicate, and they run in order.

    Nothing compares their calls, and gloo ends a process that gets a longer message than it
    expects. So a task must first make sure with `all_say` that all ranks run the same one.
    """

    def __init__(self, group: dist.ProcessGroup, host_of: list[int], title: str) -> None:
        self._connections = _Connections(group, title)
        self.rank, self.size, self.bytes_sent = group.rank(), group.size(), 0
        self.hosts: list[list[int]] = [[] for _ in range(max(host_of) + 1)]
        for rank, host in enumerate(host_of):
            self.hosts[host].append(rank)
        self.neighbours = self.hosts[host_of[self.rank]]
        self._stores = itertools.count()
        self._tasks = _Tasks()
        arguments = self._tasks, self._connections
        thread = threading.Thread(target=_serve, args=arguments, name="cgx_channel", daemon=True)
        thread.start()
        weakref.finalize(self, _stop, self._tasks, thread, self._connections)

    def new_store(self) -> dist.Store:
        """An empty one, which is the same on all ranks. For the thread that submits."""
        return dist.PrefixStore(f"channel {next(self._stores)}", self._connections.store)

    def submit(self, task: Callable[[], _T]) -> Future[_T]:
        """Once a task has failed, all later ones do, and so do the peers'."""
        result: Future[_T] = Future()
        self._tasks.put((task, result))
        return result

    def start_exchange(
        self, messages: Mapping[int, Tensor], expected: Mapping[int, int]
    ) -> dict[int, Tensor]:
        """Both are by peer, in bytes. What it returns has arrived after the next `all_say`.

        The task must make one more after that, which shows that its own messages have arrived.
        """
        inbox = {peer: torch.empty(n, dtype=torch.uint8) for peer, n in expected.items() if n}
        self._connections.post({peer: each for peer, each in messages.items() if len(each)}, inbox)
        self.bytes_sent += sum(map(len, messages.values()))
        return inbox

    def all_say(self, *numbers: int) -> list[list[int]]:
        """Collective, with as many numbers on each rank. Returns each rank's."""
        table, connections = torch.tensor([numbers] * self.size), self._connections
        rows, peers = table.unbind(), connections.peers
        connections.post(dict.fromkeys(peers, rows[self.rank]), {at: rows[at] for at in peers})
        self.bytes_sent += len(peers) * rows[0].nbytes
        connections.wait(connections.receives)
        return table.tolist()
