# Fine-tunes the released 1.7B model on one node of eight GPUs.
pretrained: Qwen/Qwen3-ASR-1.7B
batch:
  buckets: [3, 5, 7, 10, 15, 20, 30]
  size: [56, 32, 24, 16, 10, 8, 4]
  max_sequence: 700
train:
  epochs: 1
  micro_batches: 8
  learning_rate: 2.0e-5
  schedule: linear
  warmup_ratio: 0.02
  weight_decay: 0.0    # As in Qwen's own fine-tuning script,
  precision: bf16      # and so is this.
  attention: auto      # FlashAttention where it is installed, else SDPA.
  device: cuda
  processes: 8
  workers: 8
  checkpoint_minutes: 25
  checkpoint_every: 25%
  keep_checkpoints: 5
  evaluate_every: 10%
  milestone_every: 25%
  keep_style: true
  base_share: 0.25
