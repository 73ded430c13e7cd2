# From nothing, on one node of eight GPUs. The entry must name evaluate.asr.
# There is no upstream model: the depth, width, batch and schedule follow F5-TTS's base model, a
# flow model over the same Vocos frames, and the rest is untuned.
model:
  aligned: true
  max_speakers: 4096
  vocoder: charactr/vocos-mel-24khz
tokenizer:
  vocab_size: 1        # Characters alone.
batch:
  auto: true           # What fits,
  max_seconds: 410     # up to 38,400 frames.
train:
  steps: 1200000
  max_epochs: 300      # Shortens the run below about 3,500 hours.
  micro_batches: 8
  optimizer: muon
  learning_rate: 1.0e-4
  schedule: linear
  warmup_ratio: 0.02
  weight_decay: 0.01
  clip_norm: 1.0
  precision: bf16
  dropout: 0.1
  ema_decay: 0.9999
  device: cuda
  processes: 8
  workers: 8
  checkpoint_minutes: 25
  checkpoint_every: 25%
  keep_checkpoints: 5
  evaluate_every: 5%
  milestone_every: 25%
evaluate:
  steps: 16
  guidance: 0.7
  dev_prompts: 240
  max_samples: 2400
