"""A manifest's other columns, which are read only where a filter or a slice names them."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

PREFIX = "extra:"


def name_key(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def match_extra(names: Sequence[str], wanted: Sequence[str]) -> dict[str, str]:
    """The raw frame's name for a column to the manifest's, for those that it has."""
    by_key = {name_key(name): name for name in reversed(names)} if wanted else {}
    return {
        PREFIX + name: name if name in names else by_key[name_key(name)]
        for name in wanted
        if name_key(name) in by_key
    }


def extra_fields(fields: Mapping[str, Any], wanted: Sequence[str]) -> dict[str, Any]:
    """Of a JSON object. Its `true` and its lists become the text that a table would have."""
    values = {ours: fields[theirs] for ours, theirs in match_extra([*fields], wanted).items()}
    return {
        key: json.dumps(v, ensure_ascii=False, default=str) if isinstance(v, bool | list) else v
        for key, v in values.items()
    }
