OVERFIT = {"steps": 80, "learning_rate": 0.01}
PRELOAD = ("nemo.collections.asr",)


def entry(folder):
    return {
        "recipe": "parakeet",
        "model": {
            "mel_bins": 16,
            "subsampling_channels": 4,
            "encoder": {"layers": 1, "width": 32, "heads": 2, "expansion": 1},
            "predictor": {"layers": 1, "width": 16},
            "joint_width": 32,
            "ctc_warmup_steps": 3,
        },
        # The golden losses are of each batch's own statistics.
        # The encoder thaws after a resumption.
        "train": {"batch_norm": "batch", "groups": {"encoder": {"frozen_until": 3}}},
    }


def transcribe(export, waveforms, languages):
    import soundfile
    from nemo.collections.asr.models import ASRModel
    from transformers import AutoProcessor, ParakeetForTDT

    models = {code: ASRModel.restore_from(f"{export}/{code}.nemo") for code in set(languages)}
    texts = []
    for waveform, language in zip(waveforms, languages, strict=True):
        model = models[language]
        assert type(model).__name__ == "EncDecHybridRNNTCTCBPEModel"
        soundfile.write("clip.wav", waveform, 16_000, "FLOAT")
        texts.append(model.transcribe(["clip.wav"])[0].text)
        config = model.get_transcribe_config()
        config.pad_min_duration = 0  # Or NeMo pads an array, though not a file, to a second.
        assert model.transcribe([waveform], override_config=config)[0].text == texts[-1]
        stock, processor = (
            ParakeetForTDT.from_pretrained(export, variant=language),
            AutoProcessor.from_pretrained(export),
        )
        written = stock.generate(**processor(waveform, sampling_rate=16_000)).sequences
        assert processor.batch_decode(written, skip_special_tokens=True) == texts[-1:]
    return texts
