# `run` holds step 2 of this recipe on two ranks and the metrics of all its steps.
# `export` is that step's export.
output_dir: run
model:
  config:
    model_type: llama
    vocab_size: 261
    hidden_size: 8
    intermediate_size: 8
    num_hidden_layers: 3
    num_attention_heads: 2
    num_key_value_heads: 1
    head_dim: 16
    initializer_range: 0.3
    tie_word_embeddings: true
  block_size: 16
  topk: 2
  index_share: DFS
  lora: {rank: 2, targets: [q_proj, down_proj]}
data:
  path: data.jsonl
train:
  seq_len: 64
  batch_size: 2
  lr: 0.01
warmup:
  steps: 1
stages:
  - {steps: 1, seq_len: 48, rope: {rope_theta: 500.0}}
  - {steps: 2, seq_len: 96, rope: {rope_type: linear, factor: 2.0}, lr: 0.005}
parallel:
  device: cpu
  zero_stage: 3
checkpoint:
  every: 2
eval:
  every: 0
