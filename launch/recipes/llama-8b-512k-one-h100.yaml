# LoRA on Llama 3.1 8B at 524,288 tokens a sequence, on one H100 with 128 GiB of host memory:
#   msa-dist train --config launch/recipes/llama-8b-512k-one-h100.yaml --data.path FOLDER
output_dir: runs/llama-8b-512k-one-h100
model:
  path: meta-llama/Llama-3.1-8B # gated: accept its licence on the hub, and run `hf auth login`
  lora: {rank: 16}
data:
  path: data/long-documents
train:
  steps: 300
  seq_len: 524288
checkpoint:
  every: 20
