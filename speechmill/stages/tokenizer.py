"""Load, train or extend the model's tokenizer, and report how well it fits each language."""

from collections.abc import Iterable, Iterator
from itertools import chain, starmap
from typing import Any

import pyarrow.compute as pc

from speechmill.base.errors import UserError
from speechmill.base.files import atomic_output, write_json
from speechmill.base.paths import CACHE, CORPUS, ROOT, ModelPaths
from speechmill.corpus.sampling import sample_audio, sample_transcripts
from speechmill.corpus.scored_rows import scored_utterances
from speechmill.corpus.store import Corpus
from speechmill.modeling.preparation import preparation_class
from speechmill.params.config import Params
from speechmill.text.tokenizers import describe_coverage, format_coverage, load_tokenizer
from speechmill.training.pins import keep_pinned_tokenizer

_MOST_NAMED = 1000


def run(params: Params, name: str) -> None:
    model, paths = params.models[name], ModelPaths(name)
    corpus = Corpus.open(CORPUS, root=ROOT, cache=CACHE)
    recipe = preparation_class(model.recipe)
    texts = sample_transcripts(corpus, "train", model.tokenizer.max_sentences)

    def read(sample_rate: int) -> Iterator[Any]:
        from speechmill.batching.loader import Example  # PyTorch is slow to import.

        return starmap(Example, sample_audio(corpus, model.tokenizer.max_clips, sample_rate))

    with atomic_output(paths.tokenizer, folder=True) as out:
        if not keep_pinned_tokenizer(paths, model, texts, out):
            blocks = corpus.scan(["duration_s"])
            longest_s = max(pc.max(block["duration_s"]).as_py() or 0 for block in blocks)
            fitted = recipe.fit_to_corpus(model, longest_s=longest_s)
            recipe.write_tokenizer(fitted, texts, out).save(out)
            recipe.study_audio(fitted, read, out)
        recipe.study_corpus(model, corpus, out)
        coverage = describe_coverage(load_tokenizer(out), texts)
        scored = scored_utterances(corpus, params.corpus, ROOT, CACHE)
        left_out = recipe.write_language_model(model, texts, scored, out)
        findings = _count(chain(left_out, recipe.review_corpus(model, corpus, texts, out)))
        write_json(out / "report.json", coverage | ({"findings": findings} if findings else {}))
        print(format_coverage(coverage))
        for heading, found in findings.items():
            print(f"{heading}: {found['count']:,}, such as {found['sample_ids'][0]}")
        for language, figures in coverage["languages"].items():
            if figures["unknown_rate"] > model.tokenizer.max_unknown_rate:
                raise UserError(
                    f"{figures['unknown_rate']:.2%} of the tokens of {language} are unknown. In "
                    f"models.{name}.tokenizer, raise new_tokens or max_unknown_rate; or name a "
                    "model whose tokenizer has that script."
                )


def _count(findings: Iterable[tuple[str, str]]) -> dict[str, Any]:
    counted: dict[str, Any] = {}
    for heading, sample_id in findings:
        found = counted.setdefault(heading, {"count": 0, "sample_ids": []})
        found["count"] += 1
        if found["count"] <= _MOST_NAMED:
            found["sample_ids"].append(sample_id)
    return counted
