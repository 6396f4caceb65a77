# Warms up indexers for SmolLM2-135M with the backbone frozen, in minutes on a CPU. See docs/quickstart.md.
# With train.steps above warmup.steps, the whole model then goes on to train sparse.
output_dir: runs/smollm2
model:
  path: HuggingFaceTB/SmolLM2-135M
  block_size: 32
  topk: 16
data:
  path: python:stdlib
  min_tokens: 2048
train:
  steps: 12
  seq_len: 2048
  batch_size: 1
  lr: 2.0e-5
  indexer_lr: 2.0e-3
  schedule: linear
warmup:
  steps: 12
eval:
  every: 0 # `msa-dist eval` measures the export
