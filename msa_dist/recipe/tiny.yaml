# A two-layer model on the bytes of Python's standard library: no download, and seconds on a CPU.
output_dir: runs/tiny
model:
  config:
    model_type: llama
    vocab_size: 320
    hidden_size: 64
    intermediate_size: 128
    num_hidden_layers: 2
    num_attention_heads: 8
    num_key_value_heads: 2
    head_dim: 16
    initializer_range: 0.2 # uneven attention from the start, for the indexers to learn
  block_size: 16
  topk: 4
  index_heads: 4
  index_key_heads: 1
  index_dim: 16
data:
  path: python:stdlib
train:
  steps: 20
  seq_len: 256
  batch_size: 4
  micro_batch_size: 2
  lr: 3.0e-3
  indexer_lr: 2.0e-2
warmup:
  steps: 2
checkpoint:
  every: 0
eval:
  every: 10
  sequences: 4
