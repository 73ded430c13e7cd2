"""Reads `params.yaml` and the presets."""

import re
from collections.abc import Iterable
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent, Event

from speechmill.base.errors import UserError

_MOST_YAML_BYTES, _MOST_NESTING, _MOST_VALUES = 1 << 20, 32, 1_000_000


def read_yaml(path: Path) -> Any:
    """Reads YAML 1.2 with DVC's parser, so that both see the same values."""
    if path.stat().st_size > _MOST_YAML_BYTES:
        raise UserError(f"{path} is over 1 MB. Name many manifests with one glob.")
    data = path.read_bytes()
    # Pasted from a page, it looks like a space, and YAML takes the key and value for one word.
    if pasted := re.search(rb"^[ -]*(\w+:)?\xc2\xa0", data, re.MULTILINE):
        line = data.count(b"\n", 0, pasted.end()) + 1
        raise UserError(f"{path}, line {line}: replace the no-break space with a plain one.")
    return deepcopy(_parse(data, path))


@lru_cache(maxsize=32)  # Entries share presets, and the parser is slow.
def _parse(data: bytes, path: Path) -> Any:
    try:
        _check_size(YAML(typ="safe", pure=True).parse(data), path)
        return YAML(typ="safe", pure=True).load(data)
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        problem = getattr(error, "problem", None) or "it is not UTF-8 text"
        raise UserError(f"{where}: not valid YAML: {problem}.") from None


def _check_size(events: Iterable[Event], path: Path) -> None:
    """Before anything is built: deep nesting overflows the stack, and aliases can fill memory."""
    values, opened, anchors = 0, [], {}
    for event in events:
        where = f"{path}, line {event.start_mark.line + 1}"
        if isinstance(event, CollectionStartEvent):
            opened.append((event.anchor, values))
        elif isinstance(event, CollectionEndEvent):
            anchor, before = opened.pop()
            anchors[anchor] = values - before
        values += anchors.get(event.anchor, 1) if isinstance(event, AliasEvent) else 1
        if len(opened) > _MOST_NESTING:
            raise UserError(f"{where}: lists and keys are nested more than {_MOST_NESTING} deep.")
        if values > _MOST_VALUES:
            raise UserError(f"{where}: with its aliases, it has over {_MOST_VALUES:,} values.")
