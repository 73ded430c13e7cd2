"""Where releases are kept: one small interface over a local folder and an R2 bucket."""

from pathlib import Path
from typing import Protocol

from speechmill.base.environment import project_home
from speechmill.base.errors import UserError
from speechmill.base.progress import Advance
from speechmill.base.s3.settings import R2_NAMES, Access, r2_access, variables
from speechmill.release.folder import FolderStore


class Store(Protocol):
    """Keys are relative, with `/` between their parts. An object is whole or absent."""

    def url(self, key: str = "") -> str:
        """Where a user finds `key`."""

    def check(self) -> None:
        """Raises `UserError` now if writing would fail later. Leaves nothing behind."""

    def list(self, prefix: str) -> dict[str, int]:
        """The keys that start with `prefix`, sorted, each with its size in bytes."""

    def put_file(self, key: str, path: Path, advance: Advance = ...) -> None:
        """Stores and verifies a file. A file that is already there is not sent again."""

    def get_file(self, key: str, path: Path, advance: Advance = ...) -> None:
        """Writes the object to `path`, whole or not at all."""

    def read(self, key: str) -> bytes | None:
        """A small object, or None if there is none."""

    def swap(self, key: str, old: bytes | None, new: bytes) -> bool:
        """Writes `new` only if the object is still `old` (None: absent), as one atomic step."""

    def delete(self, key: str) -> None:
        """Does nothing if there is no such object."""


def open_store(url: str, root: Path, *, patient: bool = True) -> Store:
    """The store at `publish.url`, for the project at `root`. Uses no network.

    A request waits out about a minute of outage, or only seconds if it is not `patient`.
    """
    if not url.startswith("s3://"):
        return FolderStore(project_home(root) / Path(url).expanduser())
    credentials = read_credentials(root)
    from speechmill.release.r2 import R2Store

    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    return R2Store(bucket, prefix, credentials, patient=patient)


def read_credentials(root: Path) -> Access:
    """R2's. The environment wins over `.env`, and AWS's variables and files are never consulted."""
    values = variables(root)
    if missing := [name for name in R2_NAMES if name not in values]:
        raise UserError(
            f"An s3:// address is on R2, which needs {', '.join(missing)} in the environment or in "
            f"{project_home(root) / '.env'}. Add them, or set publish.url to a folder; see "
            "docs/how-to/publish.md."
        )
    return r2_access(root)
