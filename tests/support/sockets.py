"""Asks Linux which sockets this process has, and how many bytes it has put on them."""

import contextlib
import os
import socket
import struct

import torch.distributed as dist

# Offsets in the kernel's struct tcp_info.
_NOT_SENT, _BYTES_SENT, _BYTES_RETRANSMITTED = 144, 200, 208


def descriptors() -> list[int]:
    """Those of the open sockets."""
    found = []
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # closed meanwhile
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                found.append(int(name))
    return found


def bytes_written() -> int:
    """Everything written to the open TCP sockets, gloo's own headers included."""
    total = 0
    for descriptor in descriptors():
        with contextlib.suppress(OSError):  # closed meanwhile, or not TCP
            with socket.socket(fileno=os.dup(descriptor)) as connection:
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 232)
            total += struct.unpack_from("I", info, _NOT_SENT)[0]
            total += struct.unpack_from("Q", info, _BYTES_SENT)[0]
            total -= struct.unpack_from("Q", info, _BYTES_RETRANSMITTED)[0]
    return total


def sent_by_all(call):
    """Collective. The bytes that all ranks put on their sockets."""
    before = bytes_written()
    call()
    dist.barrier()
    counts = [0] * dist.get_world_size()
    dist.all_gather_object(counts, bytes_written() - before)
    return sum(counts)
