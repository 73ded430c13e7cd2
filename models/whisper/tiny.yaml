# Fine-tunes the smallest released model on a CPU, from a few hours of sentences.
pretrained: openai/whisper-tiny
model:
  window: batch
  full_window_share: 0.02
  join_share: 0.5      # The other batches teach it short windows, for `convert --short-window`.
  timestamp_share: 0.5
  keep_vocabulary: true
batch:
  max_seconds: 30      # One window, when joined.
  max_utterances: 8
  looseness: 0.2
  mix_lengths: true
train:
  epochs: 2
  micro_batches: 2
  learning_rate: 2.0e-5
  warmup_ratio: 0.05
  schedule: linear
  betas: [0.9, 0.98]
  eps: 1.0e-6
  groups:
    front_end: {frozen: true}
    # The lowest layers would fit the corpus's microphones, which is most of what it forgets.
    encoder: {learning_rate: 4.0e-4, layer_decay: 0.35}
  precision: auto
  export: best
  evaluate_every: 100%
  checkpoint_every: 25%
  dev_samples: 100     # Each is decoded at the whole window, which is slow.
  keep_style: true
  base_share: 0.4
