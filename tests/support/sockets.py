"""Asks Linux how many bytes this process has put on its TCP sockets."""

import contextlib
import os
import socket
import struct

import torch.distributed as dist

# Offsets in the kernel's struct tcp_info.
_NOT_SENT, _BYTES_SENT, _BYTES_RETRANSMITTED = 144, 200, 208


def bytes_written() -> int:
    """Everything written to the open TCP sockets, gloo's own headers included."""
    total = 0
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # closed meanwhile, or not TCP
            if not os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                continue
            with socket.socket(fileno=os.dup(int(name))) as connection:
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
