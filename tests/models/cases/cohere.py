OVERFIT = {"steps": 60, "learning_rate": 0.01}


def entry(folder):
    stack = {"layers": 1, "width": 32, "heads": 2, "feed_forward": 32}
    return {
        "recipe": "cohere",
        "model": {"mel_bins": 16, "subsampling_channels": 4, "encoder": stack, "decoder": stack},
        # The settings that the first release gave the golden losses with.
        "batch": {
            "looseness": 0.03,
            "max_seconds": 4,
            "mix_lengths": False,
            "short_first_epochs": 1,
        },
        "train": {"batch_norm": "batch"},
    }


def transcribe(export, waveforms, languages):
    from transformers import AutoProcessor, CohereAsrForConditionalGeneration

    processor = AutoProcessor.from_pretrained(export)
    model, report = CohereAsrForConditionalGeneration.from_pretrained(
        export, output_loading_info=True
    )
    assert not any(report.values()), report
    texts = []
    for waveform, language in zip(waveforms, languages, strict=True):
        inputs = processor(waveform, sampling_rate=16_000, language="en")
        token = processor.tokenizer.convert_tokens_to_ids(f"<|{language}|>")
        inputs["decoder_input_ids"][:, 4:6] = token
        tokens = model.generate(**inputs, max_new_tokens=64)
        texts += processor.decode(tokens, skip_special_tokens=True)
    return texts
