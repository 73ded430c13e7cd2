# Fine-tunes large-v3 (1.55B) on one node of eight GPUs. The batch of 256 and the optimiser are
# the Whisper paper's; the rest is untuned.
pretrained: openai/whisper-large-v3
model:
  join_share: 1
  timestamp_share: 0.5
batch:
  size: 16
train:
  epochs: 2
  micro_batches: 16
  learning_rate: 5.0e-6
  schedule: linear
  warmup_ratio: 0.05
  betas: [0.9, 0.98]
  eps: 1.0e-6
  weight_decay: 0.1
  clip_norm: 1.0
  precision: bf16
  spec_augment: {frequency_masks: 1, frequency_bins: 27, time_masks: 1, time_frames: 100}
  device: cuda
  processes: 8
  workers: 8
  activation_checkpointing: true
  checkpoint_minutes: 25
  checkpoint_every: 25%
  keep_checkpoints: 5
  evaluate_every: 10%
  milestone_every: 25%
  keep_style: true
  base_share: 0.25
