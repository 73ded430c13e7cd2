"""The speakers whose voices a text-to-speech model learns."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from speechmill.base.errors import UserError, did_you_mean
from speechmill.base.files import read_json, write_json
from speechmill.corpus.store import Corpus

UNNAMED = "unnamed"  # Stands for the rows that name no speaker.


@dataclass(frozen=True)
class Speakers:
    names: list[str] = field(default_factory=list)  # Most audio first. They are numbered from 1.
    defaults: dict[str, str] = field(default_factory=dict)  # By language.

    FILE = "speakers.json"

    def with_those_of(self, corpus: Corpus, most: int) -> Self:
        """Those that it has keep their numbers, and a language keeps its default."""
        in_language: Counter[tuple[str, str]] = Counter()
        for block in corpus.scan(["split", "speaker", "language", "duration_s"]):
            rows = pa.table(block.filter(pc.equal(block["split"], "train")))
            groups = rows.group_by(["speaker", "language"], use_threads=False)
            for row in groups.aggregate([("duration_s", "sum")]).to_pylist():
                in_language[row["speaker"] or UNNAMED, row["language"]] += row["duration_s_sum"]
        in_all: Counter[str] = Counter()
        for (name, _), seconds in in_language.items():
            in_all[name] += seconds
        names = [*dict.fromkeys([*self.names, *dict(in_all.most_common())])][:most]
        defaults, learnt = dict(self.defaults), {*names}
        for (name, language), _ in in_language.most_common():
            if name in learnt:
                defaults.setdefault(language, name)
        return type(self)(names, defaults)

    def numbers(self) -> dict[str, int]:
        """Number 0 is for all the other speakers together."""
        return {name: number for number, name in enumerate(self.names, 1)}

    def choose(self, name: str | None, language: str) -> int:
        """Without a name, the speaker who has the most audio in `language`."""
        if name is None:
            return self.numbers().get(self.defaults.get(language, ""), 0)
        if name not in self.names:
            raise UserError(f'The model has no speaker "{name}"{did_you_mean(name, self.names)}')
        return self.names.index(name) + 1

    def save(self, folder: Path) -> None:
        write_json(folder / self.FILE, {"format_version": 1, **asdict(self)})

    @classmethod
    def load(cls, folder: Path) -> Self:
        values = read_json(folder / cls.FILE, format_version=1)
        return cls(values["names"], values["defaults"])
