# Teaches a small head a language from an hour or two of speech, on a CPU. It reads the lowest
# third of Parakeet's encoder, which is frozen, and so runs only once over each clip.
pretrained: nvidia/parakeet-tdt-0.6b-v3
model:
  layers: 8
  head: {reads: [4, 6], width: 192, layers: 1}
  consistency_weight: 0.3
  decoder: language_model
  language_model: {beams: 64}
features:
  precompute: true
batch:
  max_utterances: 8
  max_seconds: 60
  looseness: 0.1
train:
  top_layers: 0
  epochs: 20
  micro_batches: 1
  learning_rate: 4.0e-3
  warmup_ratio: 0.04
  schedule: linear
  betas: [0.9, 0.98]
  weight_decay: 0.05
  groups:
    encoder: {learning_rate: 5.0e-5}   # For more top_layers.
  dropout: 0.1
  spec_augment: {time_masks: 8, time_frames: 2}
  export: last
  dev_metric: cer
  evaluate_every: 10%
  checkpoint_every: 10%
  dev_samples: 200
