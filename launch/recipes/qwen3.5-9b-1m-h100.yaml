# The text model of Qwen3.5 9B at 1,048,576 tokens a sequence on two nodes of 8 H100. It needs the 'hybrid' extra.
#   sbatch --nodes 2 launch/slurm.sbatch train --config launch/recipes/qwen3.5-9b-1m-h100.yaml --data.path FOLDER
output_dir: runs/qwen3.5-9b-1m-h100
model:
  path: Qwen/Qwen3.5-9B
data:
  path: data/long-documents
train:
  steps: 1100
  seq_len: 1048576
  batch_size: 4
checkpoint:
  every: 50
