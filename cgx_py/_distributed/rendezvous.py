"""Agrees on store keys that no earlier group has used, and on the settings of the group.

torchrun's store outlives destroy_process_group() and restarts, and group names repeat. A rank
that is early would otherwise read a peer's old address and connect to a closed port.

Rank 0 collects what the others say, so that each of those makes a fixed number of requests.
"""

import contextlib
import json
import time
import uuid
import zlib
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_EVERY_RANK_MUST = "Every rank must make the group, and make its first compressed call."
# Of this module and the monitor. Versions that differ in it agree only on how facts are said.
_PROTOCOL = "3"
_BETWEEN_SEARCHES = 1.0  # seconds


def _did_not_join(store: dist.Store, size: int, timeout: timedelta) -> Exception:
    missing = [rank for rank in range(1, size) if not store.check([f"joined/{rank}"])] or [0]
    error: Exception = dist.DistStoreError(
        f"cgx: ranks {missing} of this group did not join within {timeout}. {_EVERY_RANK_MUST}"
    )
    return error


def _answer_peers(store: dist.Store, size: int, timeout: timedelta) -> str:
    prefix = uuid.uuid4().hex
    joined = [f"{prefix}/joined/{rank}" for rank in range(1, size)]
    questions = [f"question/{rank}" for rank in range(1, size)]
    answered: set[bytes] = set()
    start = searched = time.monotonic()
    while joined and not store.check(joined):
        now = time.monotonic()
        if now - start > timeout.total_seconds():
            raise _did_not_join(dist.PrefixStore(prefix, store), size, timeout)
        present = questions if store.check(questions) else []
        # Answering those who have come tells them, and later this rank, who has not.
        if not present and now - searched > min(_BETWEEN_SEARCHES, timeout.total_seconds() / 4):
            present, searched = [key for key in questions if store.check([key])], now
        # A question may be an old one. Answering it does no harm, and the new one will replace it.
        if new := set(store.multi_get(present) if present else ()) - answered:
            keys = [f"answer/{each.decode()}" for each in new]
            store.multi_set(keys, [prefix] * len(keys))  # type: ignore[attr-defined]
            answered |= new
        time.sleep(min(0.0005 + (now - start) / 20, 0.05))
    return prefix


def _ask_rank_0(store: dist.Store, rank: int, timeout: timedelta) -> str:
    question = uuid.uuid4().hex
    store.set(f"question/{rank}", question)
    try:
        store.wait([f"answer/{question}"], timeout)
    except RuntimeError as error:
        raise dist.DistStoreError(
            f"cgx: rank 0 of this group did not answer rank {rank} within {timeout}. "
            + _EVERY_RANK_MUST
        ) from error
    return store.get(f"answer/{question}").decode()


def _collect(store: dist.Store, topic: str, size: int) -> list[str]:
    return [each.decode() for each in store.multi_get([f"said/{topic}/{i}" for i in range(size)])]


def _publish(store: Any, key: str, value: object) -> None:
    """Every rank fetches it, and the ranks mostly say the same."""
    store.set(key, zlib.compress(json.dumps(value).encode()))


def _published(store: dist.Store, key: str) -> Any:
    return json.loads(zlib.decompress(store.get(key)))


def all_ranks_say(store: dist.Store, topic: str, rank: int, size: int, text: str) -> list[str]:
    """Collective, on a fresh store. Returns each rank's text."""
    store.set(f"said/{topic}/{rank}", text)
    if rank == 0:
        _publish(store, f"all said/{topic}", _collect(store, topic, size))
    return list(_published(store, f"all said/{topic}"))


def _linger(store: dist.Store, topic: str, rank: int, size: int) -> None:
    """Rank 0 may hold the store, and must not raise and exit before the others have read it."""
    with contextlib.suppress(RuntimeError):
        store.set(f"said/{topic}/{rank}", "")
        if rank == 0:
            _collect(store, topic, size)


def first_problem(store: dist.Store, topic: str, rank: int, size: int, problem: str) -> str:
    """Collective, on a fresh store. Returns the lowest rank's `problem` that is not empty."""
    if problem := next(filter(None, all_ranks_say(store, topic, rank, size, problem)), ""):
        _linger(store, f"{topic} failed", rank, size)
    return problem


def raise_together(
    store: dist.Store, topic: str, rank: int, size: int, problem: str, kind: type[Exception]
) -> None:
    """Collective, on a fresh store. Raises on all ranks if any has a problem."""
    if text := first_problem(store, topic, rank, size, problem and f"on rank {rank}, {problem}"):
        raise kind(f"cgx: {text}")


def _first_difference(facts: Mapping[int, str]) -> str:
    """`facts` has some ranks' JSON, with rank 0's."""
    rank = next((rank for rank, text in facts.items() if text != facts[0]), 0)
    first, theirs = json.loads(facts[0]), json.loads(facts[rank])
    for name in first | theirs:
        if theirs.get(name) != first.get(name):
            return f"{name} is {first.get(name)} on rank 0, and {theirs.get(name)} on rank {rank}"
    return ""


def meet(
    store: dist.Store,
    rank: int,
    size: int,
    timeout: timedelta,
    facts: Mapping[str, str],
    host: str = "",
) -> tuple[dist.Store, list[str]]:
    """Collective. Returns a view of `store` that is fresh and the same on all ranks, and each
    rank's `host`.

    Raises ValueError on all ranks unless they give the same `facts`.
    """
    store, own = dist.PrefixStore("cgx", store), json.dumps({"the protocol": _PROTOCOL, **facts})
    prefix = _ask_rank_0(store, rank, timeout) if rank else _answer_peers(store, size, timeout)
    store = dist.PrefixStore(prefix, store)
    keys = [f"{each}/{rank}" for each in ("said/facts", "said/host", "joined")]
    store.multi_set(keys, [own, host, ""])  # type: ignore[attr-defined]
    if rank == 0:
        difference = _first_difference(dict(enumerate(_collect(store, "facts", size))))
        hosts = [] if difference else _collect(store, "host", size)
        _publish(store, "outcome", [difference, hosts])
    try:
        store.wait(["said/facts/0"], timeout)  # which it says once all have joined
    except RuntimeError as error:
        raise _did_not_join(store, size, timeout) from error
    # The outcome from a rank 0 of another version may not be readable.
    if not (difference := _first_difference({0: store.get("said/facts/0").decode(), rank: own})):
        difference, hosts = _published(store, "outcome")
    if difference:
        _linger(store, "refused", rank, size)
        raise ValueError(
            f"cgx: {difference} of this group: use the same version of cgx_py and the same "
            "variables on all ranks"
        )
    return store, hosts
