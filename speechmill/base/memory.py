"""Refuses work that cannot fit in memory, since the system would kill it without a word."""

import resource
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from speechmill.base.errors import UserError

_CGROUP = Path("/sys/fs/cgroup")  # Inside a container, its own.


def free_bytes() -> int:
    """What this process may still take, under the machine's, its container's and its own limit."""
    memory = psutil.virtual_memory()
    if sys.platform != "linux":  # macOS compresses memory, and makes swap space as it needs it.
        return int(memory.total)
    rooms = [memory.available + psutil.swap_memory().free]
    with suppress(OSError, ValueError):  # No limit is spelt "max".
        used = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))["anon"]
        rooms.append(int((_CGROUP / "memory.max").read_text()) - int(used))
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        rooms.append(limit - psutil.Process().memory_info().vms)
    return max(min(rooms), 0)


def require_memory(needed: float, what: str, way_out: str = "use a smaller model") -> None:
    if needed > (free := free_bytes()):
        raise UserError(
            f"{what} needs {needed / 1e9:.3g} GB of memory, and {free / 1e9:.3g} GB is free. "
            f"Close other programs, use a larger machine, or {way_out}."
        )
