# The package's model, shrunk until it learns a small vocabulary from nothing on a CPU, with a codec
# that is fitted to the corpus. The entry must name evaluate.asr.
model:
  layers: 3
  width: 128
  heads: 4
  key_value_heads: 4
  head_width: 32
  feed_forward: 256
  # In so few steps it learns to follow the text only if the sequences are short, and the audio
  # around a masked token gives little away. At 25 frames a second, the codec blurs words.
  fitted_codec: {frame_rate: 32}
  codebook_weights: [8, 3, 1, 1]
  mask_ratio: [0.5, 1]
  language_shown: 1
  voice_frames: 8
  spread_text: true
tokenizer:
  vocab_size: 512
features:
  precompute: true
batch:
  pack: true
  max_tokens: 512
train:
  steps: 1500
  micro_batches: 2
  optimizer: muon
  learning_rate: 3.0e-3
  warmup_ratio: 0.03
  betas: [0.9, 0.98]
  ema_decay: 0.99
evaluate:
  steps: 8
  guidance: 1
  dev_prompts: 32
  max_samples: 200
  withhold_text: true
