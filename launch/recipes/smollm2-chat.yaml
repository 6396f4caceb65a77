# Gives SmolLM2-135M-Instruct sparse attention and fine-tunes it on conversations, with loss on the answers.
# --data.path takes your own records of {"messages": [{"role": ..., "content": ...}]}.
output_dir: runs/smollm2-chat
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: HuggingFaceTB/smol-smoltalk
  max_tokens: 8192
train:
  steps: 120
  seq_len: 8192
  lr: 5.0e-5
  ramp_steps: 10
warmup:
  steps: 20
  batch_size: 1
eval:
  every: 20
