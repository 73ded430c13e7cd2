"""Keeps a server on the live release of a model.

Each server has a folder in the user's cache, with the version that it serves and the one before.
So a rollback downloads nothing, and a restart outlives an outage of the store.
"""

import gc
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from speechmill.base.errors import Unavailable, UserError
from speechmill.base.files import atomic_output, fingerprint, remove, sha256_file
from speechmill.base.progress import note
from speechmill.host.served import Host
from speechmill.modeling.opening import open_model
from speechmill.release.catalog import MANIFEST, Manifest
from speechmill.release.pull import choose_version, pull
from speechmill.release.store import Store

_LAST = "served.txt"
# A release that failed is tried again, since publishing can mend it. So that a large one is not
# downloaded without pause, each rest is as long as all the attempts so far took, up to this.
_LONGEST_REST_S = 600


@contextmanager
def following(host: Host, store: Store, form: str) -> Iterator[None]:
    """Serves the live release on entry, and each later one until the block ends."""
    copies = user_cache_path("speechmill") / "host" / fingerprint([store.url(host.name), form])
    with _unused_folder(copies) as folder:
        follower, stop = _Follower(host, store, form, folder), threading.Event()
        follower.start()

        def follow() -> None:
            while not stop.wait(host.settings.poll_s):
                follower.poll()

        threading.Thread(target=follow, name="follower", daemon=True).start()
        try:
            yield
        finally:
            stop.set()


@contextmanager
def _unused_folder(parent: Path) -> Iterator[Path]:
    """Several servers on one machine may follow one model."""
    parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        for number in count():
            with suppress(Timeout):
                held.enter_context(FileLock(parent / f"{number}.lock", blocking=False))
                break
        yield parent / str(number)


class _Follower:
    def __init__(self, host: Host, store: Store, form: str, folder: Path) -> None:
        self._host, self._store, self._form, self._folder = host, store, form, folder
        last = folder / _LAST
        self._kept = last.read_text().split() if last.exists() else []  # Newest last.
        self._failed, self._problem = "", ""
        self._spent_s = self._retry_at = 0.0  # On the version that failed.
        self._has_garbage = False

    def start(self) -> None:
        """Without the store, or with a damaged live release, it serves what it served last."""
        live = ""
        try:
            live = self._live()
            self._switch(live)
        except Exception as error:
            may_pass = live or isinstance(error, Unavailable | OSError)
            if not (may_pass and self._kept and _is_whole(self._copy(self._kept[-1]))):
                raise
            self._switch(self._kept[-1])
            self._report(error)

    def poll(self) -> None:
        if self._has_garbage:  # A model that was replaced, or that failed, may be in a cycle.
            self._has_garbage = False
            gc.collect()
        live, started = "", time.monotonic()
        try:
            live = self._live()
            if live == self._failed and started < self._retry_at:
                return
            if live != self._host.served.version:
                self._has_garbage = True
                self._switch(live)
        except Exception as error:  # A library may raise anything for a damaged model.
            if live and not isinstance(error, Unavailable):
                now = time.monotonic()
                self._spent_s = now - started + self._spent_s * (live == self._failed)
                self._failed, self._retry_at = live, now + min(self._spent_s, _LONGEST_REST_S)
            self._report(error)
        else:
            if self._host.is_stale:
                note(f"{self._host.name} follows the live release again.")
            self._host.is_stale, self._problem, self._failed = False, "", ""

    def _live(self) -> str:
        return choose_version(self._store, self._host.name, None)

    def _copy(self, version: str) -> Path:
        return self._folder / version.replace("/", "-")

    def _switch(self, version: str) -> None:
        copy = self._copy(version)
        self._remove_all_but(*self._kept, version)
        if not _is_whole(copy):
            remove(copy)
            pull(self._store, self._host.name, copy, version, self._form)
        self._host.serve(open_model(copy, self._host.settings.recipe), version)
        note(f"Serving {self._host.name} {version}.")
        self._kept = [*(old for old in self._kept if old != version), version][-2:]
        with atomic_output(self._folder / _LAST) as aside:
            aside.write_text("\n".join(self._kept))
        self._remove_all_but(*self._kept)

    def _remove_all_but(self, *versions: str) -> None:
        for path in {*self._folder.glob("*")} - {self._folder / _LAST, *map(self._copy, versions)}:
            remove(path)

    def _report(self, error: Exception) -> None:
        """Once, however long it lasts."""
        problem = str(error) if isinstance(error, UserError | OSError) else repr(error)
        if problem != self._problem:
            note(f"warning: still serving {self._host.name} {self._host.served.version}. {problem}")
        self._host.is_stale, self._problem = True, problem


def _is_whole(copy: Path) -> bool:
    try:
        manifest = Manifest.decode((copy / MANIFEST).read_bytes(), str(copy))
        return all(sha256_file(copy / file) == digest for file, digest in manifest.files.items())
    except (UserError, OSError):
        return False
