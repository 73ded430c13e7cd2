# Fine-tunes the smallest released model on a CPU, from a few hours of sentences.
pretrained: openai/whisper-tiny
model:
  window: batch
  full_window_share: 0.02
  keep_vocabulary: true
batch:
  max_utterances: 4
  looseness: 0.2
  mix_lengths: true
train:
  epochs: 2
  micro_batches: 2
  learning_rate: 3.0e-5
  warmup_ratio: 0.05
  schedule: linear
  betas: [0.9, 0.98]
  eps: 1.0e-6
  groups:
    front_end: {frozen: true}
  precision: auto
  export: best
  evaluate_every: 25%
  checkpoint_every: 25%
  dev_samples: 100     # Each is decoded at the whole window, which is slow.
