# The recipe of every run here, with the changes in test_stored_formats.MID_PASS.
output_dir: run
model:
  config:
    model_type: llama
    vocab_size: 259
    hidden_size: 4
    intermediate_size: 4
    num_hidden_layers: 1
    num_attention_heads: 1
    num_key_value_heads: 1
    head_dim: 16
    tie_word_embeddings: true
    rope_parameters: {rope_type: linear, factor: 4.0, rope_theta: 10000.0}
  block_size: 16
  topk: 2
data:
  path: data
train:
  steps: 4
  seq_len: 16
  batch_size: 40
  micro_batch_size: 40
  optimizer: sgd
warmup:
  steps: 1
parallel:
  device: cpu
checkpoint:
  every: 2
  keep: 9
eval:
  every: 0
