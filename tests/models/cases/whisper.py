OVERFIT = {"steps": 80, "learning_rate": 0.01}


def entry(folder):
    shape = {"mel_bins": 16, "layers": 1, "width": 32, "heads": 2, "feed_forward": 32}
    # These would make a clip's loss depend on its batch; test_whisper_windows.py covers them.
    model = shape | {"window": "longest", "join_share": 0, "timestamp_share": 0}
    batch = {"max_seconds": 4, "max_utterances": 4, "looseness": 0.03, "mix_lengths": False}
    groups = {"front_end": {"frozen": False}, "encoder": {"learning_rate": None, "layer_decay": 1}}
    train = {"warmup_ratio": 0.1, "groups": groups, "base_share": 0.25}
    train |= {"precision": "fp32", "export": "last", "evaluate_every": 500}
    return {"recipe": "whisper", "pretrained": None, "model": model, "batch": batch, "train": train}


def transcribe(export, waveforms, languages):
    from transformers import AutoProcessor, WhisperForConditionalGeneration

    processor = AutoProcessor.from_pretrained(export)
    model, report = WhisperForConditionalGeneration.from_pretrained(
        export, output_loading_info=True
    )
    assert not any(report.values()), report
    inputs = processor(waveforms, sampling_rate=16_000, return_tensors="pt")
    tokens = model.generate(**inputs, language=[f"<|{code}|>" for code in languages])
    return processor.decode(tokens, skip_special_tokens=True)
