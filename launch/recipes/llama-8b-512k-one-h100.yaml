# LoRA on Llama 3.1 8B at 524,288 tokens a sequence, on one H100 with 110 GiB of host memory:
#   msa-dist train --config launch/recipes/llama-8b-512k-one-h100.yaml --data.path FOLDER
output_dir: runs/llama-8b-512k-one-h100
model:
  path: meta-llama/Llama-3.1-8B # gated: accept its licence on the hub, and run `hf auth login`
  dtype: bfloat16
  rope: {factor: 32.0} # its own factor of 8 reaches 131,072 tokens
  lora: {rank: 16}
  fuse: true
data:
  path: data/long-documents
  facts: 0.01 # text alone hardly teaches retrieval
train:
  steps: 300
  seq_len: 524288
  batch_size: 1
  lr: 1.0e-4
  schedule: cosine
  ramp_steps: 10
warmup: # dense, so on short sequences
  steps: 100
  freeze_backbone: true
  seq_len: 32768
  indexer_lr: 1.0e-3
parallel:
  zero_stage: 1
  device: cuda
memory:
  recompute: true
  mlp_tiles: 32
  offload_activations: true
  host_gib: 84
checkpoint:
  every: 20
