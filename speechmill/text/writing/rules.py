"""The settings of scoring, and their version."""

from typing import Any

from pydantic import field_validator

from speechmill.base.files import fingerprint
from speechmill.base.settings import Settings
from speechmill.text.normalize import normalize

# Raise it whenever a text would score differently, with the version of the `evaluate` stage.
# Scores that record none are of version 1, which was `normalize` alone.
VERSION = 2


class Rules(Settings):
    """What a project accepts beyond the usual: `scoring` in `params.yaml`."""

    equivalences: tuple[tuple[str, ...], ...] = ()  # Groups of words or phrases.
    across_scripts: bool = False
    spellings: str | None = None  # A column of the manifests, with references that list them.

    @field_validator("equivalences", mode="before")
    @classmethod
    def _are_groups(cls, groups: Any) -> Any:
        listed: Any = groups if isinstance(groups, list | tuple) else [groups]
        for group in listed:
            is_list = isinstance(group, list | tuple) and len(group) > 1
            if not (is_list and all(isinstance(way, str) and normalize(way) for way in group)):
                raise ValueError(
                    "each line should list two or more spellings, as `- [Acme, Ackmee]`, with any "
                    f"number in quotes. Found {str(group)[:60]!r}."
                )
        return groups

    @property
    def version(self) -> str:
        """Two scores can be compared only if this is the same for both."""
        own = [sorted(map(sorted, self.equivalences)), self.across_scripts, self.spellings]
        return f"{VERSION}+{fingerprint(own)[:8]}" if any(own) else str(VERSION)


USUAL = Rules()
