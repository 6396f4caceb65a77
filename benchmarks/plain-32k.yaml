# launch/recipes/smollm2-32k.yaml with nothing done for retrieval. long_context_quality.py adds to it.
model:
  path: HuggingFaceTB/SmolLM2-135M
  fuse: true
data:
  path: python:stdlib
  min_tokens: 4096
  packing: concatenate
  facts: 0
  quotes: 0
train:
  micro_batch_size: 4
  lr: 2.0e-4
  indexer_lr: 3.0e-4
  schedule: cosine
  ramp_steps: 10
warmup:
  steps: 40
  freeze_backbone: false
  seq_len: 8192
  batch_size: 4
stages:
  - steps: 40
    seq_len: 16384
    batch_size: 2
    rope: {rope_theta: 1.0e+6}
  - steps: 80
    seq_len: 32768
    batch_size: 1
memory:
  recompute: true
  offload_activations: false
  budget_gib: 15
eval:
  every: 40
  fraction: 0.05
