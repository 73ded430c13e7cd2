# The released architecture, shrunk until it learns a small vocabulary from nothing on a CPU.
model:
  mel_bins: 64
  subsampling_channels: 32
  encoder: {layers: 2, width: 128, heads: 4, feed_forward: 256}
  decoder: {layers: 2, width: 128, heads: 4, feed_forward: 256}
  ctc_weight: 0.3
tokenizer:
  vocab_size: 768
features:
  precompute: true     # On a CPU, decoding the audio again every epoch would cost half the time.
batch:
  max_seconds: 21
  looseness: 0.2
  mix_lengths: true    # Sorted batches need this and `batch_norm`: see docs/reference/training.md.
train:
  steps: 1500
  micro_batches: 2
  learning_rate: 2.0e-3
  warmup_ratio: 0.05
  betas: [0.9, 0.98]
  ema_decay: 0.99
  batch_norm: fixed
  spec_augment: {frequency_masks: 1, frequency_bins: 8, time_masks: 1, time_frames: 10}
with_pretrained:
  train: {keep_style: true, base_share: 0.25}
