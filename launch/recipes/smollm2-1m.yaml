# Takes SmolLM2-135M from 8,192 tokens to 1,048,576, on one GPU.
# It reads the source of installed packages, and learns to retrieve in code. Give --data.path your own kind of text.
output_dir: runs/smollm2-1m
model:
  path: HuggingFaceTB/SmolLM2-135M
data:
  path: [python:stdlib, python:transformers, python:sympy, python:pandas, python:numpy, python:matplotlib, python:networkx,
         python:deepspeed, python:fontTools, python:huggingface_hub, python:pyarrow, python:setuptools, python:datasets]
  min_tokens: 1024
  packing: concatenate
  facts: 0.1
train:
  reach: 1048576 # most steps are short, and skip positions
  batch_size: 1
  schedule: linear
  distill: 0.5 # only the warm-up is within the original's reach
warmup:
  steps: 120
  freeze_backbone: false
stages:
  - {steps: 400, seq_len: 65536}
  - {steps: 600, seq_len: 65536, indexers: 19}
  - {steps: 70, seq_len: 262144}
  - {steps: 5, seq_len: 1048576} # a short stage after this one can undo much of the retrieval
eval:
  every: 0 # `msa-dist eval` measures the export
