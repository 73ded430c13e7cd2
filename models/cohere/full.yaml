# Fine-tunes the released 2B model on one node of eight GPUs.
pretrained: CohereLabs/cohere-transcribe-03-2026
model:
  label_smoothing: 0.1
tokenizer:
  new_tokens: 8192     # About 900 for each of the nine Indic scripts.
batch:
  auto: true           # What fits,
  max_seconds: 400     # up to 53 minutes a step, so that 100 hours still make over 200 steps.
  mix_lengths: true
train:
  epochs: 2
  micro_batches: 8
  learning_rate: 5.0e-5
  min_learning_rate: 1.0e-6
  schedule: cosine
  warmup_ratio: 0.02
  betas: [0.9, 0.98]
  eps: 1.0e-9
  weight_decay: 0.01
  clip_norm: 1.0
  groups:
    front_end: {frozen: true}
    positions: {frozen: true}
    encoder: {layer_decay: 0.9}
  precision: bf16
  dropout: 0.05
  ema_decay: 0.999
  batch_norm: fixed
  spec_augment:
    frequency_masks: 2
    frequency_bins: 27
    time_masks: 2
    time_frames: 40
    time_ratio: 0.05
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
