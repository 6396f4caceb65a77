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
  steps: 4
  seq_len: 64
  batch_size: 2
  lr: 0.01
warmup:
  steps: 1
parallel:
  device: cpu
  zero_stage: 3
checkpoint:
  every: 2
eval:
  every: 0
