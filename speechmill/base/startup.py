"""Shortens the start and the end of Speechmill's own processes, which are mostly imports.

What is imported lasts as long as the process. The garbage collector's walks through PyTorch and
transformers, as they are imported and again at exit, are about a fifth of a short process's time.
"""

import atexit
import ctypes
import gc
import os
import platform
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from threading import get_ident
from typing import Any

from speechmill.base.versions import STAGE_VERSIONS

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From malloc.h.
_STAGES = "|".join(["inventory", *STAGE_VERSIONS])
_OWN_PROGRAM = re.compile(rf"stages/({_STAGES})\.py|(.*/bin/)?speechmill|speechmill\.[\w.]+")
# A pool's worker is given its parent's `argv`, which may be longer than its own command line.
_COMMAND = sys.orig_argv[-len(sys.argv) :]
# A user's program is left as it is, even if it calls a stage or a command.
_IS_OWN_PROCESS = bool(_COMMAND and _OWN_PROGRAM.fullmatch(_COMMAND[0]))
if _IS_OWN_PROCESS:
    gc.set_threshold(20_000)  # Python 3.11 starts a collection after 700 new objects.
    if _COMMAND[0].startswith("stages/"):  # Pydantic would search every installed package for them.
        os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")


def end_quickly() -> None:
    """For a program's entry point. The system takes back what is left in reference cycles."""
    atexit.register(gc.freeze)


@contextmanager
def large_imports(without: Collection[str] = ()) -> Iterator[None]:
    """Pauses the collector.

    `without` names optional packages that a library would import only because they are installed.
    In Speechmill's own processes they seem absent to this block's thread, unless already imported.
    The library may remember that, so hide only what it is never asked to use in the same process.
    """

    class Finder(PathFinder):
        @classmethod
        def find_spec(cls, name: str, path: Any = None, target: Any = None) -> Any:
            is_hidden = name in without and get_ident() == thread
            return None if is_hidden else super().find_spec(name, path, target)

    was_on, modules, thread = gc.isenabled(), len(sys.modules), get_ident()
    gc.disable()
    if _IS_OWN_PROCESS and without:
        _replace_finder(PathFinder, Finder)
    try:
        yield
    finally:
        _replace_finder(Finder, PathFinder)
        if _IS_OWN_PROCESS and len(sys.modules) > modules:
            gc.freeze()
        if was_on:
            gc.enable()


def keep_freed_memory() -> None:
    """For a process that runs a model on the CPU. It may then hold 1 GB that it is not using.

    glibc would hand each large tensor back to the system, and fault in new pages for the next.
    """
    if _IS_OWN_PROCESS and platform.libc_ver()[0] == "glibc":
        for setting in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, 1 << 30)


def _replace_finder(old: Any, new: Any) -> None:
    if old in sys.meta_path:
        sys.meta_path[sys.meta_path.index(old)] = new
