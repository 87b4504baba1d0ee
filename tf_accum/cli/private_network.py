"""Runs a command in a network namespace of its own, which has only a loopback interface.

TensorFlow's servers listen on every interface, whatever address they are given. In such a
namespace, nothing outside can reach them, not even the machine's other users.

This file runs as a script, and imports nothing of the package: a process that has started a thread,
as importing TensorFlow does, cannot enter a user namespace.
"""

import ctypes
import fcntl
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

# From <linux/sched.h>, <linux/sockios.h> and <linux/if.h>.
_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_IFREQ = struct.Struct("16sH22x")

# What to put before the command.
PREFIX = sys.executable, "-I", __file__


def why_impossible() -> str | None:
    """None if this user can make such a namespace here."""
    done = subprocess.run(PREFIX, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    return (done.stderr.strip() or f"status {done.returncode}") if done.returncode else None


def _enter() -> None:
    unshare = ctypes.CDLL(None, use_errno=True).unshare
    user, group = os.geteuid(), os.getegid()
    if unshare(_CLONE_NEWNET):
        # It takes a privilege, which anyone has within a new user namespace.
        if unshare(_CLONE_NEWUSER | _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"unshare: {os.strerror(ctypes.get_errno())}")
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, _IFREQ.pack(b"lo", _IFF_UP))


if __name__ == "__main__":
    try:
        _enter()
    except OSError as error:
        sys.exit(error.strerror)
    if sys.argv[1:]:
        os.execv(sys.argv[1], sys.argv[1:])
