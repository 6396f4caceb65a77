# Qwen3 8B at 1,048,576 tokens a sequence on two nodes of 8 B200:
#   sbatch --nodes 2 launch/slurm.sbatch train --config launch/recipes/qwen3-8b-1m-b200.yaml --data.path FOLDER
# For another cluster, `msa-dist plan --config` with this file gives the settings to change.
output_dir: runs/qwen3-8b-1m-b200
model:
  path: Qwen/Qwen3-8B
  dtype: bfloat16
  rope: {rope_type: yarn, factor: 32.0, original_max_position_embeddings: 32768}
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
  batch_size: 32
  cp: 1
  indexer_lr: 1.0e-3
parallel:
  cp: 8
  strategy: heads # a sequence stays inside one node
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
