# Qwen3-30B-A3B at 1,048,576 tokens a sequence on eight nodes of 8 H100:
#   sbatch --nodes 8 launch/slurm.sbatch train --config launch/recipes/qwen3-30b-a3b-1m-h100.yaml --data.path FOLDER
output_dir: runs/qwen3-30b-a3b-1m-h100
model:
  path: Qwen/Qwen3-30B-A3B
  config: {output_router_logits: true}
data:
  path: data/long-documents
train:
  steps: 1100
  seq_len: 1048576
  batch_size: 4
checkpoint:
  every: 50
