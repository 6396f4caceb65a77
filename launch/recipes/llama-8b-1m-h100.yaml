# Llama 3.1 8B at 1,048,576 tokens a sequence on four nodes of 8 H100:
#   sbatch --nodes 4 launch/slurm.sbatch train --config launch/recipes/llama-8b-1m-h100.yaml --data.path FOLDER
output_dir: runs/llama-8b-1m-h100
model:
  path: meta-llama/Llama-3.1-8B # gated: accept its licence on the hub, and run `hf auth login`
data:
  path: data/long-documents
train:
  steps: 1100
  seq_len: 1048576
  batch_size: 4
checkpoint:
  every: 50
