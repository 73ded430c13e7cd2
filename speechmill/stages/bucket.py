"""Gather the batch plan's inputs, and report its padding, language mix and steps per epoch."""

from speechmill.base.errors import UserError
from speechmill.base.files import atomic_output, read_json, write_json
from speechmill.base.paths import CACHE, CORPUS, ROOT, ModelPaths
from speechmill.batching.buckets import open_plan, read_probed_sizes, write_buckets
from speechmill.batching.lengths import read_lengths
from speechmill.batching.statistics import describe, format_statistics
from speechmill.corpus.reports.html import write_html
from speechmill.corpus.store import Corpus
from speechmill.params.config import Params
from speechmill.project.auditing import read_changes
from speechmill.text.tokenizers import Measure


def run(params: Params, name: str) -> None:
    model, paths, train = params.models[name], ModelPaths(name), params.models[name].train
    corpus = Corpus.open(CORPUS, root=ROOT, cache=CACHE)
    if not len(corpus.rows("test")):  # Better said now than after training.
        raise UserError(
            "The corpus has no test utterances. Add a source with `split: test`, or raise "
            "corpus.test_share. Only a person's transcript can be one, and never a model's label."
        )
    tokens, dropped = read_lengths(paths.lengths), None
    if changes := read_changes(params, name, corpus):
        tokens, dropped = changes.apply(tokens)
    with atomic_output(paths.buckets, folder=True) as out:
        left_out = write_buckets(
            corpus,
            tokens,
            Measure.load(paths.tokenizer),
            model.batch,
            read_probed_sizes(paths.fit),
            out,
            limit=train.overfit or train.max_samples,
            overfit=bool(train.overfit),
            dropped=dropped,
        )
        if changes:
            changes.save_transcripts(out / "train")
        plan = open_plan(out, model.batch, seed=train.seed, micro_batches=train.micro_batches)
        statistics = describe(plan)
        write_json(out / "report.json", {"format_version": 1, **statistics, "left_out": left_out})
        write_html(read_json(CORPUS / "report.json"), out / "report.html", statistics)
    print(format_statistics(statistics))
    for cap, barred in left_out.items():
        print(f"Left out by {cap}: {barred['count']:,}, such as {barred['sample_ids'][0]}")
