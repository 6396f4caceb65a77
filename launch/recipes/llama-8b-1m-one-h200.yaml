# LoRA on Llama 3.1 8B at 1,048,576 tokens a sequence, on one H200 with 128 GiB of host memory:
#   msa-dist train --config launch/recipes/llama-8b-1m-one-h200.yaml --data.path FOLDER
output_dir: runs/llama-8b-1m-one-h200
model:
  path: meta-llama/Llama-3.1-8B # gated: accept its licence on the hub, and run `hf auth login`
  lora: {rank: 16}
data:
  path: data/long-documents
train:
  steps: 300
  seq_len: 1048576
checkpoint:
  every: 20
