"""A small Parakeet in the layout of `nvidia/parakeet-tdt-0.6b-v3`, with seeded random weights."""

from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

TEXT = [
    "The quick brown fox jumps over the lazy dog, doesn't it?",
    "PACK MY BOX WITH FIVE DOZEN LIQUOR JUGS.",
    "zero one two three four five six seven eight nine",
    "съешь же ещё этих мягких французских булок да выпей чаю",
]


def _tokenizer(blank):
    pieces = Tokenizer(models.BPE(unk_token="<unk>"))
    pieces.pre_tokenizer, pieces.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    controls = ["<unk>", "<|nospeech|>", *(["<pad>"] if blank == "<blank>" else [])]
    trainer = trainers.BpeTrainer(vocab_size=140, special_tokens=controls, show_progress=False)
    pieces.train_from_iterator(TEXT, trainer)
    pieces.add_special_tokens([blank])
    return transformers.ParakeetTokenizer(
        tokenizer_object=pieces, unk_token="<unk>", pad_token="<pad>"
    )


def save_parakeet(folder, head="tdt"):
    """`head` is "tdt", "rnnt" or "ctc". It writes Latin and Cyrillic pieces for any sound."""
    tokenizer = _tokenizer("<pad>" if head == "ctc" else "<blank>")
    blank = len(tokenizer) - 1
    encoder = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3}
    encoder |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_mel_bins": 80}
    encoder |= {"subsampling_conv_channels": 8}
    # The released CTC and RNN-T models have all three, and the TDT has none.
    encoder |= dict.fromkeys(("attention_bias", "convolution_bias", "scale_input"), head != "tdt")
    shape = {"vocab_size": blank + 1, "pad_token_id": tokenizer.pad_token_id}
    if head != "ctc":
        shape |= {"blank_token_id": blank, "decoder_hidden_size": 24, "num_decoder_layers": 2}
    config = getattr(transformers, f"Parakeet{head.upper()}Config")(encoder_config=encoder, **shape)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = getattr(transformers, f"ParakeetFor{head.upper()}")(config)
        for name, tensor in model.state_dict().items():
            if tensor.ndim > 1:
                tensor.normal_(std=1.2 * tensor[0].numel() ** -0.5)
            elif name.endswith("running_var"):
                tensor.uniform_(0.5, 1.5)
            elif tensor.is_floating_point():
                tensor += 0.05 * torch.randn_like(tensor)
        last = model.ctc_head if head == "ctc" else model.joint.head
        last.weight *= 3
        last.bias[blank] += {"tdt": 0, "rnnt": 9, "ctc": 7}[head]
        last.bias[:3] -= 20  # No control token is written.
        if head != "ctc":
            model.decoder.embedding.weight.normal_(std=3)[blank] = 0  # NeMo starts from zeros.
            model.decoder.decoder_projector.weight *= 3
            model.generation_config.decoder_start_token_id = blank
    if head == "tdt":
        model.generation_config.suppress_tokens = [*range(blank + 1, len(last.bias))]
    model.save_pretrained(folder)
    extractor = transformers.ParakeetFeatureExtractor()
    transformers.ParakeetProcessor(extractor, tokenizer, decoder_type=head).save_pretrained(folder)
    return Path(folder)


def sounds(*seconds):
    """Clips of 16 kHz whose pitch and loudness keep changing."""
    rng, clips = np.random.default_rng(0), []
    for samples in (int(length * 16_000) for length in seconds):
        pitch, level = np.repeat(rng.uniform(0.1, 1, (2, samples // 1600 + 1)), 1600, 1)[
            :, :samples
        ]
        wave = 0.5 * level * np.sin(np.cumsum(2 * pitch**2)) + rng.normal(0, 0.01, samples)
        clips.append(wave.astype(np.float32))
    return clips
