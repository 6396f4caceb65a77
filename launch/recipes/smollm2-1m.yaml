# Takes SmolLM2-135M from 8,192 tokens to 1,048,576, on one GPU. It has run only scaled down: see docs/support.md.
# It reads the source of installed packages. For a model to use, give --data.path some long documents.
output_dir: runs/smollm2-1m
model:
  path: HuggingFaceTB/SmolLM2-135M
  rope: {rope_theta: 2.0e+9}
data:
  path: [python:stdlib, python:transformers, python:numpy, python:pandas, python:matplotlib, python:networkx, python:deepspeed]
  min_tokens: 1024
  packing: concatenate
  facts: 0.1
train:
  reach: 1048576 # most steps are short, and skip positions
  batch_size: 1
  lr: 4.0e-4
  distill: 0.5 # only the warm-up is within the original's reach
warmup:
  steps: 100
  freeze_backbone: false
stages:
  - {steps: 600, seq_len: 65536}
  - {steps: 100, seq_len: 262144}
  - {steps: 12, seq_len: 1048576}
eval:
  every: 0 # `msa-dist eval` measures the export
