# MiniMax-M3, all weights and its indexers, at 1,048,576 tokens a sequence on 32 nodes of 8 H100:
#   sbatch --nodes 32 launch/slurm.sbatch train --config launch/recipes/minimax-m3-1m-h100.yaml --data.path FOLDER
output_dir: runs/minimax-m3-1m-h100
model:
  path: MiniMaxAI/MiniMax-M3
data:
  path: data/long-documents
train:
  steps: 1000
  seq_len: 1048576
  batch_size: 4
  lr: 5.0e-6
  routing_bias_rate: 0.001
checkpoint:
  every: 100
