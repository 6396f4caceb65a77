# Takes SmolLM2-135M from 8,192 tokens to 32,768 with sparse attention, on one GPU.
# It reads Python's standard library. For a model to use, give --data.path some long documents.
output_dir: runs/smollm2-32k
model:
  path: HuggingFaceTB/SmolLM2-135M
  fuse: true
  topk: 32
data:
  min_tokens: 4096
  packing: concatenate
  facts: 0.1
train:
  micro_batch_size: 4
  lr: 2.0e-4
  indexer_lr: 4.8e-3 # far above lr, or the indexers end half trained
  schedule: cosine
  ramp_steps: 10
warmup:
  steps: 40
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
  budget_gib: 15
eval:
  every: 40
  fraction: 0.05
