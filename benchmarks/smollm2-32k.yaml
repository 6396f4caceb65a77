# Trains SmolLM2-135M sparse at 32,768 tokens, for the part `candidates` of run.sh, which gives it the data.
model:
  path: HuggingFaceTB/SmolLM2-135M
  rope: {rope_theta: 1000000.0}
  fuse: true
data:
  min_tokens: 16384
  workers: 3
train:
  steps: 300
  seq_len: 32768
  batch_size: 1
  lr: 2.0e-4
  indexer_lr: 3.0e-4
  ramp_steps: 0
warmup:
  steps: 20
  seq_len: 8192
  batch_size: 1
  freeze_backbone: true
memory:
  recompute: true
  budget_gib: 14
