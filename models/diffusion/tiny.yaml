# Learns a voice from an hour of speech, from nothing, on a CPU. The entry must name evaluate.asr.
model:
  aligned: true
  attention: false     # Convolutions learn sooner, and take sentences longer than any they have seen.
  text_layers: 3
  frame_layers: 3
  layers: 3
  width: 128
  heads: 4
  feed_forward: 320
  flow_share: 0.35
  silence: 0
  sample_rate: 24000
  frame_rate: 60
tokenizer:
  vocab_size: 1        # Characters alone.
features:
  precompute: true
batch:
  looseness: 0.1
  max_seconds: 16
train:
  steps: 3000
  max_epochs: 80       # Shortens the run below about twenty minutes of speech.
  micro_batches: 2
  optimizer: muon
  learning_rate: 1.0e-2
  schedule: linear
  warmup_ratio: 0.02
  betas: [0.9, 0.98]
  weight_decay: 0.05
  dropout: 0.1
  evaluate_every: 100%
  export: last
evaluate:
  steps: 4
  guidance: 0.7
  dev_prompts: 8
  max_samples: 200
  withhold_text: true
