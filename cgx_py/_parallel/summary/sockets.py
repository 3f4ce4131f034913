"""Asks Linux what this process has sent over TCP, which gloo and NCCL use on Ethernet.

That shows the calls which pass no hook, such as a pipeline's sends, and costs them nothing.
"""

import collections
import contextlib
import ctypes
import os
import socket
import struct

_TCP_INFO = struct.Struct("=60xI56xQ8xI")  # its pmtu, bytes_acked and segs_out
_HEADERS = 66  # bytes of Ethernet, IP and TCP in each packet
_ADDRESSES = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24)}  # in a sockaddr
_FIRST_FREE_PORT = 1024  # those below are of services such as HTTPS, and never of a rank

# Python's sockets would need a copy of each descriptor, and may change its blocking mode.
_libc = ctypes.PyDLL(None)


def _ask(function: str, *arguments: int) -> bytes:
    answer, length = ctypes.create_string_buffer(256), ctypes.c_uint32(256)
    if getattr(_libc, function)(*arguments, answer, ctypes.byref(length)):
        raise OSError(f"{function} failed")
    return answer.raw[: length.value]


class Sockets:
    def __init__(self) -> None:
        self._sent: dict[tuple[int, str], int] = {}  # which keeps those that have been closed

    def read(self) -> collections.Counter[str]:
        """The bytes so far, to "remote" addresses and to "local" ones.

        "headers" are those of short packets and acknowledgements to remote ones, which compression
        does not shrink. A full packet's add the same share to any traffic, and are left out.
        """
        with contextlib.suppress(OSError):
            for descriptor in map(int, os.listdir("/proc/self/fd")):
                with contextlib.suppress(OSError, KeyError, struct.error):  # not a TCP connection
                    self._read_one(descriptor)
        totals: collections.Counter[str] = collections.Counter()
        for (_, place), sent in self._sent.items():
            totals[place] += sent
        return totals

    def _read_one(self, descriptor: int) -> None:
        info = _ask("getsockopt", descriptor, socket.IPPROTO_TCP, socket.TCP_INFO)
        own, peer = _ask("getsockname", descriptor), _ask("getpeername", descriptor)
        address = _ADDRESSES[struct.unpack_from("H", peer)[0]]
        if struct.unpack_from("!H", peer, 2)[0] >= _FIRST_FREE_PORT:
            # Debian gives a host's own name the address 127.0.1.1.
            is_local = own[address] == peer[address] or peer[address][:-3] == b"\x7f"
            inode, (mtu, sent, packets) = os.fstat(descriptor).st_ino, _TCP_INFO.unpack_from(info)
            self._sent[inode, "local" if is_local else "remote"] = sent
            if mtu and not is_local:
                short = ctypes.c_int32(packets - sent // mtu).value  # the count has 32 bits
                self._sent[inode, "headers"] = _HEADERS * max(short, 0)
