# Qwen3-30B-A3B at 1,048,576 tokens a sequence on eight nodes of 8 H100:
#   sbatch --nodes 8 launch/slurm.sbatch train --config launch/recipes/qwen3-30b-a3b-1m-h100.yaml --data.path FOLDER
# For another cluster, `msa-dist plan --config` with this file gives the settings to change.
output_dir: runs/qwen3-30b-a3b-1m-h100
model:
  path: Qwen/Qwen3-30B-A3B
  dtype: bfloat16
  rope: {rope_type: yarn, factor: 32.0, original_max_position_embeddings: 32768}
  config: {output_router_logits: true}
data:
  path: data/long-documents
  facts: 0.01 # text alone hardly teaches retrieval
train:
  steps: 1100
  seq_len: 1048576
  batch_size: 4
  lr: 1.0e-5
  indexer_lr: 1.0e-4
  schedule: cosine
  ramp_steps: 20
warmup: # dense, so on short sequences, each on a GPU of its own
  steps: 100
  freeze_backbone: true
  seq_len: 32768
  batch_size: 64
  cp: 1
  indexer_lr: 1.0e-3
parallel:
  cp: 16
  strategy: allgather
  ep: 1 # at this length, gathering the experts sends less than their tokens would
  zero_stage: 3
  device: cuda
memory:
  recompute: true
  budget_gib: auto
checkpoint:
  every: 50
eval:
  every: 100
  sequences: 4
