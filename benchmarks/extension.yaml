# A short run towards a million tokens, which the parts `extension`, `far` and `selection` of run.sh vary.
model:
  path: HuggingFaceTB/SmolLM2-135M
  rope: {rope_theta: 5.0e+7}
data:
  path: [python:stdlib, python:transformers, python:numpy, python:pandas, python:matplotlib, python:networkx, python:deepspeed]
  min_tokens: 4096
  packing: concatenate
train: {steps: 136, seq_len: 32768, reach: 1048576}
warmup: {steps: 8}
eval: {every: 0}
