# The pipeline's one graph; docs/reference/stages.md explains it. You should not need to edit it.
# `inventory` writes each stage's version, settings and outside inputs to data/inventory/,
# so a stage re-runs exactly when its own file there changes.
vars:
  - audit: {}   # params.yaml adds the models whose rows are audited, if any.

stages:
  inventory:
    cmd: python stages/inventory.py
    always_changed: true
    params:
      - params.yaml:
      - speechmill.lock: [format_version]
    outs: [data/inventory]

  label:
    cmd: python stages/label.py
    deps: [stages/label.py, data/inventory/label.json]
    outs: [data/source-labels]

  clean:
    cmd: python stages/clean.py
    deps: [stages/clean.py, data/inventory/clean.json, data/source-labels]
    outs: [data/cleaned]

  index:
    cmd: python stages/index.py
    deps: [stages/index.py, data/inventory/index.json, data/cleaned]
    outs: [data/corpus]

  pin:
    foreach: ${models}
    do:
      cmd: python stages/pin.py ${key}
      # Not the live release: publishing must not make training stale.
      deps:
        - data/inventory/${key}/pin.json
        - data/corpus/kept
      outs:
        - data/pins/${key}

  tokenizer:
    foreach: ${models}
    do:
      cmd: python stages/tokenizer.py ${key}
      deps:
        - stages/tokenizer.py
        - data/inventory/${key}/tokenizer.json
        - data/corpus/kept
        - data/pins/${key}
      outs:
        - data/tokenizers/${key}

  lengths:
    foreach: ${models}
    do:
      cmd: python stages/lengths.py ${key}
      deps:
        - stages/lengths.py
        - data/inventory/${key}/lengths.json
        - data/corpus/kept
        - data/tokenizers/${key}
      outs:
        - data/lengths/${key}

  features:
    foreach: ${models}
    do:
      cmd: python stages/features.py ${key}
      deps:
        - stages/features.py
        - data/inventory/${key}/features.json
        - data/corpus/kept
        - data/tokenizers/${key}
      outs:
        - data/features/${key}

  probe:
    foreach: ${models}
    do:
      cmd: python stages/probe.py ${key}
      deps:
        - stages/probe.py
        - data/inventory/${key}/probe.json
        - data/tokenizers/${key}
      outs:
        - data/probes/${key}.json

  audit:
    foreach: ${audit}
    do:
      cmd: python stages/audit.py ${key}
      deps:
        - stages/audit.py
        - data/inventory/${key}/audit.json
        - data/corpus/kept
        - data/tokenizers/${key}
        - data/lengths/${key}
        - data/features/${key}
        - data/probes/${key}.json
      outs:
        - data/audits/${key}

  bucket:
    foreach: ${models}
    do:
      cmd: python stages/bucket.py ${key}
      deps:
        - stages/bucket.py
        - data/inventory/${key}/bucket.json
        - data/corpus
        - data/tokenizers/${key}
        - data/lengths/${key}
        - data/probes/${key}.json
        - data/audits/${key}   # Without an audit, a stand-in that `inventory` makes.
      outs:
        - data/buckets/${key}

  train:
    foreach: ${models}
    do:
      cmd: python stages/train.py ${key}
      deps:
        - stages/train.py
        - data/inventory/${key}/train.json
        - data/corpus/kept
        - data/pins/${key}
        - data/tokenizers/${key}
        - data/features/${key}
        - data/buckets/${key}/train
        - data/buckets/${key}/fit.json
      outs:
        - data/models/${key}
      plots:
        - data/curves/${key}/train.csv:
            x: step
            y: loss
        - data/curves/${key}/dev.csv:
            x: step
            y: wer

  evaluate:
    foreach: ${models}
    do:
      cmd: python stages/evaluate.py ${key}
      deps:
        - stages/evaluate.py
        - data/inventory/${key}/evaluate.json
        - data/corpus/kept
        - data/models/${key}
      outs:
        - data/evaluations/${key}
      metrics:
        - metrics/${key}.json:
            cache: false

  convert:
    foreach: ${models}
    do:
      cmd: python stages/convert.py ${key}
      deps:
        - stages/convert.py
        - data/inventory/${key}/convert.json
        - data/corpus/kept
        - data/models/${key}
      outs:
        - data/converted/${key}

  publish:
    foreach: ${models}
    do:
      cmd: python stages/publish.py ${key}
      deps:
        - stages/publish.py
        - data/inventory/${key}/publish.json
        - data/models/${key}
        - data/evaluations/${key}
        - data/converted/${key}
        - metrics/${key}.json
      outs:
        # Not cached, or DVC would restore the receipt of an earlier model without publishing it.
        - data/published/${key}.json:
            cache: false
