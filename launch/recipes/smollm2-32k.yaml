# Takes SmolLM2-135M from 8,192 tokens to 32,768 with sparse attention, on one GPU.
# It reads Python's standard library. For a model to use, give --data.path some long documents.
output_dir: runs/smollm2-32k
model:
  path: HuggingFaceTB/SmolLM2-135M
  topk: 32
data:
  path: python:stdlib
  min_tokens: 4096
  packing: concatenate
  quotes: 0 # as it was measured
warmup:
  steps: 40
  freeze_backbone: false
  seq_len: 8192
stages:
  - steps: 40
    seq_len: 16384
    batch_size: 2
    rope: {rope_theta: 1.0e+6}
  - steps: 80
    seq_len: 32768
    batch_size: 1
eval:
  every: 40
  fraction: 0.05
