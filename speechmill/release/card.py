"""A release's model card, in the Hugging Face hub's form."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from speechmill.base.markup import as_markdown
from speechmill.evaluation.reports.remarks import remarks
from speechmill.release.catalog import Manifest
from speechmill.release.hub_metadata import hub_metadata
from speechmill.text import terms


def model_card(name: str, version: str, manifest: Manifest) -> bytes:
    """Says only what the manifest holds, so that a damaged card can be written again."""
    return "\n".join([*_lines(name, version, manifest), ""]).encode()


def score_table(metrics: Mapping[str, Any], hours: Mapping[str, Any] | None = None) -> list[str]:
    """Markdown. With `hours`, by language and split, it has a column for those of `train`."""
    trained = {code: splits["train"] for code, splits in (hours or {}).items()}
    scores = metrics.get("languages", {})
    rows = [("all", metrics, sum(trained.values()))]
    rows += [
        (as_markdown(code), scores.get(code, {}), trained.get(code, 0))
        for code in sorted(scores | trained)
    ]
    table = [["Language", "WER", "CER", "Test words", "Training hours"], ["---", *["--:"] * 4]]
    for label, score, train_hours in rows:
        rates = (percent(score.get(key)) for key in ("wer", "cer"))
        table.append([label, *rates, f"{score.get('words', 0):,}", f"{train_hours:,.2f}"])
    return [f"| {' | '.join(row if hours else row[:-1])} |" for row in table]


def extra_score_tables(metrics: Mapping[str, Any]) -> Iterator[str]:
    for name, scores in metrics.get("test_sets", {}).items():
        yield from ("", f"### Test set {as_markdown(name)}", "", *score_table(scores))
        yield from bullets(remarks(scores))


def bullets(lines: Sequence[str]) -> list[str]:
    """A Markdown list. An id or a model's name may hold what would pass for a link or for HTML."""
    return ["", *(f"- {as_markdown(line)}" for line in lines)] if lines else []


def percent(rate: Any) -> str:
    return f"{rate:.2%}" if isinstance(rate, int | float) else "-"


def _before_and_after(base: Mapping[str, Any]) -> Iterator[str]:
    if "languages" in base:
        yield from ("", "| Language | WER before | WER after | CER before | CER after |")
        yield "| --- | --: | --: | --: | --: |"
        for code, row in base["languages"].items():
            rates = (row[side][rate] for rate in ("wer", "cer") for side in ("before", "after"))
            yield f"| {as_markdown(code)} | {' | '.join(map(percent, rates))} |"


def _usage(name: str, version: str, manifest: Manifest) -> Iterator[str]:
    if manifest.usage:
        yield from ("", "## Use", "", "This gives Speechmill's transcripts with none of its code:")
        yield from ("", f"```python\n{manifest.usage}```")
    if terms.FILE in manifest.files:
        yield from ("", f"Only Speechmill favours the terms in `{terms.FILE}`, as in these scores.")
    if manifest.converted:
        yield from ("", "## Converted forms", "")
        yield "Each has its own card, in the folder of its name. To download one alone:"
        pull = f"speechmill pull {name} --version {version} --form FORM --out FORM"
        yield from ("", "```sh", pull, "```", "")
        yield "| Form | Checked in | Clips | CER of the export | CER | MB |"
        yield "| --- | --- | --: | --: | --: | --: |"
        for form, check in manifest.converted.items():
            rates = " | ".join(map(percent, check.get("cer", (None, None))))  # A voice has none.
            size = check["bytes"][1] / 1e6
            yield f"| {form} | {check['runtime']} | {check['clips']:,} | {rates} | {size:,.1f} |"


def _lines(name: str, version: str, manifest: Manifest) -> Iterator[str]:
    lineage = manifest.lineage
    yield from ("---", hub_metadata(name, manifest), "---", "", f"# {name} {version}", "")
    yield "Trained and published by Speechmill. To download it and verify its files:"
    yield from ("", "```sh", f"speechmill pull {name} --version {version} --out {name}", "```")
    yield from _usage(name, version, manifest)
    yield from ("", "## Scores", "")
    speech = ", which is synthetic speech" if lineage.get("synthetic") else ""
    split = f"the test split of its own corpus{speech}"
    if manifest.metrics.get("prompts") == "file":
        yield f"On {manifest.metrics['utterances']:,} prompts from a file."
        recordings = f"On other texts, {split},"
    else:
        yield f"On {split}. Other speech may score very differently."
        recordings = "On the recordings,"
    if judge := manifest.metrics.get("judge"):
        floor = percent(manifest.metrics["floor"]["wer"])
        who = f"{as_markdown(judge['name'])} ({judge['fingerprint'][:8]})"
        yield f"The model said each text, and {who} wrote"
        yield f"down what it heard. {recordings} that judge's WER is {floor}."
    yield from ("", *score_table(manifest.metrics, lineage.get("hours")))
    if left_out := sum(splits.get("left_out", 0) for splits in lineage.get("hours", {}).values()):
        yield from ("", f"Training left out {left_out:,.2f} more hours of the training split.")
    yield from bullets(remarks(manifest.metrics))
    yield from _before_and_after(manifest.metrics.get("base") or {})
    yield from extra_score_tables(manifest.metrics)
    if notes := manifest.gate.get("notes"):
        yield from ("", "## The gate", *bullets(notes))
    yield from ("", "## Lineage")
    git = lineage.get("git") or {}
    changed = ", with uncommitted changes" if git.get("dirty") == "true" else ""
    facts = {
        "Recipe": lineage.get("recipe"),
        "Steps": lineage.get("step"),
        "Started from": lineage.get("started_from"),
        "Git commit": git and git["commit"] + changed,
        "Data fingerprint": lineage.get("data_fingerprint"),
        "Run fingerprint": lineage.get("fingerprint"),
        "MLflow run": (lineage.get("mlflow") or {}).get("run_id"),
        "Libraries": ", ".join(f"{k} {v}" for k, v in lineage.get("libraries", {}).items()),
    }
    yield from bullets([f"{label}: {value}" for label, value in facts.items() if value])
    params = json.dumps(lineage.get("params", {}), indent=2, ensure_ascii=False)
    # The same JSON, with no tag for a viewer that does not know code blocks.
    yield from ("", "## Params", "", "```json", params.replace("<", r"\u003c"), "```")
