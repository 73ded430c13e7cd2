# The released 0.6B model, with its own heads and tokenizer, adapted on a CPU.
pretrained: nvidia/parakeet-tdt-0.6b-v3   # 24 layers of width 1024, for 25 European languages.
model:
  reuse_heads: true
  language_vector: false
  ctc_weight: 0        # It has no CTC head.
tokenizer:
  new_tokens: 1024     # Only for a script that it lacks.
features:
  precompute: true     # The 18 frozen layers run once.
batch:
  max_hours: 2         # The cost of the run is proportional to this.
  max_seconds: 32
  looseness: 0.08
train:
  top_layers: 6
  lora: {rank: 32, alpha: 64}   # A third less work than training those layers whole.
  epochs: 1
  micro_batches: 1
  learning_rate: 2.0e-4         # Of the prediction and joint networks.
  groups:
    encoder: {learning_rate: 6.0e-4}
  schedule: linear
  warmup_ratio: 0.05
  betas: [0.9, 0.98]
  dropout: 0.1
  batch_norm: fixed
  checkpoint_every: 10%
  evaluate_every: 100%
  dev_samples: 100
  keep_style: true
  base_share: 0                 # It forgets little, and a share of 0.25 cost 0.8 points on dev.
