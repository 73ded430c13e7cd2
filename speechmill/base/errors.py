"""A user's mistake: one short message and a non-zero exit, never a traceback."""

import difflib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# Tells a caller (Prefect, the launcher) that trying again will not help.
USER_ERROR_EXIT = 2
UNAVAILABLE_EXIT = 75  # Trying again may help: EX_TEMPFAIL.


class UserError(Exception):
    """The message names the file, row or key at fault, and the way out."""


class Unavailable(UserError):
    """A service or a host did not answer, or kept failing. Trying again later may work."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """`; did you mean "x"?` for the nearest choice, or the list of choices if none is near."""
    options = sorted(choices)
    if near := difflib.get_close_matches(word, options, n=1, cutoff=0.5):
        return f'; did you mean "{near[0]}"?'
    return f"; choose from: {', '.join(options)}." if options else "."


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Wraps a program's entry point. A file system error counts as a user's error too."""
    try:
        yield
    except (UserError, OSError) as error:
        sys.stderr.write(f"error: {error}\n")  # In one write, as a launcher reads whole lines.
        may_pass = isinstance(error, Unavailable | ConnectionError | TimeoutError)
        raise SystemExit(UNAVAILABLE_EXIT if may_pass else USER_ERROR_EXIT) from None
