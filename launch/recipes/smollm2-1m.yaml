# Takes SmolLM2-135M from 8,192 tokens to 1,048,576, on one GPU. docs/benchmarks.md says what has been measured.
# It reads the source of installed packages. For a model to use, give --data.path some long documents.
output_dir: runs/smollm2-1m
model:
  path: HuggingFaceTB/SmolLM2-135M
  rope: {rope_theta: 2.0e+10}
  index_dim: 32 # the slower half of a head's channels
data:
  path: [python:stdlib, python:transformers, python:numpy, python:pandas, python:matplotlib, python:networkx, python:deepspeed]
  min_tokens: 1024
  packing: concatenate
  facts: 0.1
train:
  reach: 1048576 # most steps are short, and skip positions
  batch_size: 1
  lr: 5.0e-4
  schedule: linear
  distill: 0.5 # only the warm-up is within the original's reach
warmup:
  steps: 50
  freeze_backbone: false
stages:
  - {steps: 200, seq_len: 65536}
  - {steps: 100, seq_len: 65536, indexers: 19}
  - {steps: 100, seq_len: 262144}
  - {steps: 30, seq_len: 524288}
  - {steps: 8, seq_len: 1048576} # a short stage after this one would undo much of the retrieval
eval:
  every: 0 # `msa-dist eval` measures the export
