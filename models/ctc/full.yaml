# Fine-tunes XLS-R (0.3B) on one node of eight GPUs. These settings are untuned.
pretrained: facebook/wav2vec2-xls-r-300m
model:
  decoder: language_model
batch:
  max_seconds: 200
  looseness: 0.1
  mix_lengths: true
train:
  steps: 400000        # About one epoch of 150,000 hours,
  max_epochs: 20       # and fewer for a smaller corpus.
  micro_batches: 8
  learning_rate: 1.0e-4
  warmup_ratio: 0.1
  schedule: linear
  betas: [0.9, 0.98]
  groups:
    front_end: {frozen: true}
    encoder: {frozen_until: 200}
    head: {learning_rate: 1.0e-3}
  dropout: 0.05
  precision: bf16
  spec_augment: {frequency_masks: 2, frequency_bins: 64, time_masks: 8, time_frames: 10}
  augment:
    speed: [0.9, 1.1]
  export: best
  device: cuda
  processes: 8
  workers: 8
  checkpoint_minutes: 25
  checkpoint_every: 25%
  evaluate_every: 5%
  milestone_every: 25%
