# The released architecture, shrunk until it learns a small vocabulary from nothing on a CPU.
model:
  mel_bins: 64
  subsampling_channels: 16
  encoder: {layers: 2, width: 128, heads: 4, feed_forward: 256}
  decoder: {layers: 2, width: 96, heads: 4, feed_forward: 192}
  ctc_weight: 0.3
tokenizer:
  vocab_size: 768
features:
  precompute: true     # On a CPU, decoding the audio again every epoch would cost half the time.
batch:
  max_seconds: 8
  short_first_epochs: 1
train:
  steps: 2000
  micro_batches: 2
  learning_rate: 2.0e-3
  warmup_ratio: 0.05
  betas: [0.9, 0.98]
  ema_decay: 0.99
  spec_augment: {frequency_masks: 1, frequency_bins: 8, time_masks: 1, time_frames: 10}
with_pretrained:
  train: {keep_style: true, base_share: 0.25}
