# MiniMax-M3, all weights and its indexers, at 1,048,576 tokens a sequence on 32 nodes of 8 H100:
#   sbatch --nodes 32 launch/slurm.sbatch train --config launch/recipes/minimax-m3-1m-h100.yaml --data.path FOLDER
# For another cluster, `msa-dist plan --config` with this file gives the settings to change.
output_dir: runs/minimax-m3-1m-h100
model:
  path: MiniMaxAI/MiniMax-M3
  dtype: bfloat16
data:
  path: data/long-documents
train:
  steps: 1000
  seq_len: 1048576
  batch_size: 4
  lr: 5.0e-6
  schedule: cosine
  ramp_steps: 20
  routing_bias_rate: 0.001
warmup:
  steps: 0 # its indexers are trained already
parallel:
  cp: 64
  strategy: ring
  head_degree: 4
  ep: 8
  zero_stage: 3
  device: cuda
memory:
  recompute: true
  offload_activations: true
  budget_gib: auto
checkpoint:
  every: 100
eval:
  every: 100
  sequences: 4
