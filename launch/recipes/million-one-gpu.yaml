# 24 layers and 106M parameters on one 80 GB GPU, a 1,048,576-token document a step.
# The document is source files of Python's standard library end to end, as bytes.
output_dir: runs/million-one-gpu
model:
  config:
    model_type: llama
    vocab_size: 320
    hidden_size: 512
    intermediate_size: 1408
    num_hidden_layers: 24
    num_attention_heads: 16 # on one KV head, as each of MiniMax-M3's four groups
    num_key_value_heads: 1
    head_dim: 128
    max_position_embeddings: 1048576
    rope_theta: 50000000.0
data:
  path: python:stdlib
  packing: concatenate
train:
  steps: 5
  seq_len: 1048576
  lr: 3.0e-4
warmup:
  steps: 2
parallel:
  device: cuda
