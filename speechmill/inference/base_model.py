"""Has the pretrained model that an entry starts from transcribe each test clip, once."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from speechmill.base.errors import Unavailable, UserError
from speechmill.base.files import fingerprint
from speechmill.base.paths import CACHE
from speechmill.base.progress import note
from speechmill.corpus.store import Utterance
from speechmill.evaluation.recognition.base_model import BaseModel
from speechmill.inference.runner import Runner
from speechmill.inference.text_cache import TextCache
from speechmill.modeling.judge import public_name
from speechmill.modeling.opening import open_model
from speechmill.modeling.pretrained import fingerprint_pretrained
from speechmill.params.entry import ModelSettings


@contextmanager
def decode_base(
    entry: ModelSettings, sets: Mapping[str, Sequence[Utterance]], scratch: Path
) -> Iterator[dict[str, BaseModel]]:
    """By test set; empty if no base is to be scored. One that cannot transcribe is no error.

    Its texts can be read until the block ends.
    """
    if not (entry.pretrained and entry.evaluate.base):
        yield {}
        return
    name = public_name(entry.pretrained)
    with ExitStack() as stack:
        try:
            runner = _runner(entry, entry.pretrained)
            content = fingerprint_pretrained(entry.pretrained, "pretrained", ask_hub=False)
            cache = TextCache(CACHE / "base" / f"{fingerprint(content)}.sqlite")
            stack.enter_context(closing(cache))
            who, folder = f"the base model, {name}", scratch / "base"
            found = cache.transcribe(runner, sets, folder, who=who, try_languages=True)
        except Unavailable:
            raise
        except UserError as error:
            note(f"The base model, {name}, is not scored: {error}")
            bases = dict.fromkeys(sets, BaseModel(name))
        else:
            bases = {key: BaseModel(name, texts, texts.lacks) for key, texts in found.items()}
        yield bases


def _runner(entry: ModelSettings, base: str) -> Runner:
    found = open_model(base, where="pretrained")  # Its recipe is not always the entry's.
    # A base may pad each clip to 30 s where the export does not, and so need more memory.
    smaller = entry.evaluate.model_copy(update={"batch_seconds": entry.evaluate.batch_seconds / 4})
    changes = {"recipe": found.recipe, "evaluate": smaller}
    return Runner(found.folder, entry.model_copy(update=changes))
