# Llama 3.1 8B at 1,048,576 tokens a sequence on four nodes of 8 H100:
#   sbatch --nodes 4 launch/slurm.sbatch train --config launch/recipes/llama-8b-1m-h100.yaml --data.path FOLDER
# For another cluster, `msa-dist plan --config` with this file gives the settings to change.
output_dir: runs/llama-8b-1m-h100
model:
  path: meta-llama/Llama-3.1-8B # gated: accept its licence on the hub, and run `hf auth login`
  dtype: bfloat16
  rope: {factor: 64.0} # its own factor of 8 reaches 131,072 tokens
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
  cp: 16
  strategy: allgather
  head_degree: 8 # heads inside a node, keys between two nodes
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
