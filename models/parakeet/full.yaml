# A pretrained 1.1B encoder under new heads, on one node of eight GPUs.
pretrained: nvidia/parakeet-tdt-1.1b   # 42 layers of width 1024, subsampling by 8.
model:
  joint_width: 640
  max_duration: 4
  language_vector: true
  ctc_weight: 0.3
  ctc_warmup_steps: 3000
tokenizer:
  vocab_size: 32768
batch:
  max_seconds: 480     # One for each GPU. The joint needs no cap on utterances or tokens.
  min_duration_s: 0.5
  max_duration_s: 20
  temperature: 0.3
  mix_lengths: true
train:
  steps: 200000
  max_epochs: 100      # Shortens the run below about 2,000 hours.
  micro_batches: 8
  learning_rate: 1.0e-3
  groups:
    encoder: {learning_rate: 2.0e-5, frozen_until: 5000}
  precision: bf16
  batch_norm: fixed    # Sorted batches need this and `mix_lengths`: see docs/reference/training.md.
  device: cuda
  processes: 8
  # The rest is untuned.
  schedule: cosine
  warmup_ratio: 0.025
  betas: [0.9, 0.98]
  weight_decay: 1.0e-3
  spec_augment:
    frequency_masks: 2
    frequency_bins: 27
    time_masks: 10
    time_frames: 100
    time_ratio: 0.05
  workers: 8
  checkpoint_minutes: 25
  checkpoint_every: 25%
  keep_checkpoints: 5
  evaluate_every: 5%
  milestone_every: 25%
  keep_style: true
  base_share: 0.25
