"""The slow imports, made once in the process that test ranks are forked from."""

import gc
import importlib
import os

from speechmill.base.startup import large_imports

with large_imports():
    import torch._dynamo  # noqa: F401
    from transformers import (  # noqa: F401
        AutoTokenizer,
        CohereAsrForConditionalGeneration,
        Qwen3ASRForConditionalGeneration,
        WhisperForConditionalGeneration,
    )
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    import speechmill.training.export
    import speechmill.training.loop  # noqa: F401
    import tests.projects  # noqa: F401

    get_checkpoint_conversion_mapping("whisper")  # The first call compiles every model's patterns.
    for module in os.environ.get("SPEECHMILL_TEST_PRELOAD", "").split():
        importlib.import_module(module)
    gc.freeze()
gc.set_threshold(20_000)  # As in Speechmill's own processes.
