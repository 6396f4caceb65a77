# A small Llama from scratch on 65,536-token sequences of Python's standard library, shared by two GPUs.
output_dir: runs/llama-64k
model:
  config:
    model_type: llama
    vocab_size: 320
    hidden_size: 256
    intermediate_size: 768
    num_hidden_layers: 4
    num_attention_heads: 4
    num_key_value_heads: 1
    head_dim: 128
    max_position_embeddings: 65536
    rope_theta: 1000000.0
    # At the usual 0.02 attention starts flat, and the KL starts at zero and rises as attention sharpens.
    initializer_range: 0.125
  index_dim: 64
data:
  path: python:stdlib
  packing: concatenate
train:
  steps: 40
  seq_len: 65536
  batch_size: 1
  lr: 5.0e-4
  indexer_lr: 3.0e-3
warmup:
  steps: 8
parallel:
  cp: 2
  device: cuda
eval:
  every: 20
  sequences: 1
