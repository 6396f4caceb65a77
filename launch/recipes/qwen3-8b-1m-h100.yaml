# Qwen3 8B at 1,048,576 tokens a sequence on four nodes of 8 H100:
#   sbatch --nodes 4 launch/slurm.sbatch train --config launch/recipes/qwen3-8b-1m-h100.yaml --data.path FOLDER
output_dir: runs/qwen3-8b-1m-h100
model:
  path: Qwen/Qwen3-8B
  rope: {rope_type: yarn, factor: 32.0, original_max_position_embeddings: 32768}
data:
  path: data/long-documents
  facts: 0.01 # text alone hardly teaches retrieval
train:
  steps: 1100
  seq_len: 1048576
  batch_size: 4
checkpoint:
  every: 50
