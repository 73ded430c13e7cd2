"""One message for a lack of memory, which each library reports in its own way."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from speechmill.base.errors import UserError

_SIGNS = re.compile(r"allocate memory|out of memory|bad_alloc", re.IGNORECASE)


class OutOfMemory(UserError, MemoryError):
    """No fault of the model's, so it must not count as a model that cannot be run."""


@contextmanager
def explaining_memory(model: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if not (isinstance(error, MemoryError) or _SIGNS.search(str(error))):
            raise
        raise OutOfMemory(
            f"There is too little memory to run {model}. Close other programs, lower "
            "--batch-seconds, or use a smaller model or one that is converted to int8."
        ) from None
