# Teaches whisper-small's encoder a language from an hour or two of speech, on a CPU.
pretrained: openai/whisper-small
model:
  layers: 9            # Of 12. The top ones tell less about the sounds of a new language.
  pool_after: 4
  decoder: language_model
  language_model: {beams: 100}
features:
  precompute: true     # The 4 frozen layers run once.
batch:
  max_utterances: 8
  max_seconds: 60
  looseness: 0.05
train:
  top_layers: 5
  epochs: 6
  micro_batches: 1
  learning_rate: 2.0e-4
  warmup_ratio: 0.07
  schedule: linear
  betas: [0.9, 0.98]
  groups:
    encoder: {frozen_until: 30}   # Until the head gives it useful gradients.
    head: {learning_rate: 3.0e-3}
  spec_augment: {frequency_masks: 3, frequency_bins: 80, time_masks: 8, time_frames: 6}
  precision: auto
  export: last
  dev_metric: cer
  evaluate_every: 20%
  checkpoint_every: 10%
  dev_samples: 200
evaluate:
  base: false          # Decoding a language that it hardly knows would take as long as training.
