# Takes SmolLM2-135M from 8,192 tokens to 32,768 with sparse attention, on one GPU.
# It reads Python's standard library. For a model to use, give --data.path some long documents.
output_dir: runs/smollm2-32k
model:
  path: HuggingFaceTB/SmolLM2-135M
  fuse: true
data:
  min_tokens: 4096
train:
  lr: 2.0e-4
  indexer_lr: 3.0e-4
  schedule: cosine
warmup:
  steps: 20
  batch_size: 1
  freeze_backbone: true
stages:
  - steps: 60
    seq_len: 8192
    batch_size: 4
    micro_batch_size: 4
    rope: {rope_theta: 1.0e+6}
  - steps: 100
    seq_len: 32768
    batch_size: 1
    data: {min_tokens: 16384}
memory:
  recompute: true
  budget_gib: auto
eval:
  every: 60
  fraction: 0.05
