"""Precompute the model's features, if its entry asks for that."""

from speechmill.base.files import atomic_output, fingerprint, read_json, sha256_file, write_json
from speechmill.base.paths import CACHE, CORPUS, ROOT, ModelPaths
from speechmill.base.versions import STAGE_VERSIONS
from speechmill.params.config import Params
from speechmill.params.decoding import without_decoding
from speechmill.project.inputs import inputs_path


def run(params: Params, name: str) -> None:
    model, paths = params.models[name], ModelPaths(name)
    with atomic_output(paths.features, folder=True) as out:
        if not model.features.precompute:
            write_json(out / "none.json", {})  # DVC does not keep an empty folder.
            return
        from speechmill.base.workers import Workers
        from speechmill.corpus.store import Corpus
        from speechmill.modeling.precompute import default_workers, write_features

        inputs = without_decoding(model.recipe, read_json(inputs_path("features", name)))
        # Not the corpus's audio: each shard is cached by its own.
        key = {part: inputs.get(part) for part in ("settings", "pretrained", "edits")}
        if model.stores_frozen:  # Their output shows which settings matter: see `write_features`.
            key["settings"] = None
        key["recipe"], key["version"] = model.recipe, STAGE_VERSIONS["features"]
        key["fitted"] = [*map(sha256_file, sorted(paths.tokenizer.glob("*.safetensors")))]
        given = None if model.stores_frozen else params.corpus.workers  # Each would hold the model.
        count = given or default_workers(model, paths.tokenizer)
        with Workers(count, params.corpus.dask_address) as workers:
            write_features(
                Corpus.open(CORPUS, root=ROOT, cache=CACHE),
                model,
                paths.tokenizer,
                out,
                cache=CACHE / "features" / name,
                key=fingerprint(key),
                workers=workers,
            )
