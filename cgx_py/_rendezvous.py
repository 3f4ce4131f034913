"""Agrees on store keys that no earlier group has used.

torchrun's store outlives destroy_process_group() and restarts, and group names repeat. A rank
that is early would otherwise read a peer's old address and connect to a closed port.
"""

import time
import uuid
from datetime import timedelta

import torch.distributed as dist


def _answer_peers(store: dist.Store, size: int, timeout: timedelta) -> str:
    prefix = uuid.uuid4().hex
    deadline = time.monotonic() + timeout.total_seconds()
    missing = list(range(1, size))
    pause = 0.0005
    while missing := [rank for rank in missing if not store.check([f"{prefix}/joined/{rank}"])]:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(
                f"cgx: ranks {missing} of this group did not join within {timeout}. "
                "Every rank must make the group, and make its first compressed call."
            )
        # A question may be an old one. Answering it does no harm, and the new one will replace it.
        for rank in missing:
            if store.check([f"question/{rank}"]):
                store.set(f"answer/{store.get(f'question/{rank}').decode()}", prefix)
        time.sleep(pause)
        pause = min(2 * pause, 0.05)
    return prefix


def _ask_rank_0(store: dist.Store, rank: int, timeout: timedelta) -> str:
    question = uuid.uuid4().hex
    store.set(f"question/{rank}", question)
    try:
        store.wait([f"answer/{question}"], timeout)
    except RuntimeError as error:
        raise dist.DistStoreError(
            f"cgx: rank 0 of this group did not answer rank {rank} within {timeout}. "
            "Every rank must make the group, and make its first compressed call."
        ) from error
    prefix = store.get(f"answer/{question}").decode()
    store.set(f"{prefix}/joined/{rank}", "")
    return prefix


def fresh_store(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.Store:
    """Collective. Returns a view of `store` that is empty and the same on all ranks."""
    store = dist.PrefixStore("cgx", store)
    prefix = _answer_peers(store, size, timeout) if rank == 0 else _ask_rank_0(store, rank, timeout)
    return dist.PrefixStore(prefix, store)
