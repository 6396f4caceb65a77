"""Fine-tunes a pretrained model sparse with TRL's SFTTrainer, LoRA and context parallelism.

torchrun --nproc-per-node 2 examples/trl_sft.py --cp 2

It reads Python's standard library, and saves a model that `msa_dist.from_pretrained` loads.
"""

import argparse
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

import msa_dist


def main(arguments=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--output", default="exports/trl")
    parser.add_argument("--cp", type=int, default=1, help="ranks that share each batch")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--topk", type=int, default=4)
    parser.add_argument("--block-size", type=int, default=64)
    options = parser.parse_args(arguments)

    on_gpu = torch.cuda.is_available()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    msa_dist.convert(model, topk=options.topk, block_size=options.block_size)
    files = sorted(Path(argparse.__file__).parent.glob("[a-c]*.py"))
    trainer = SFTTrainer(
        model,
        args=SFTConfig(
            options.output,
            max_steps=options.steps,
            max_length=options.length,
            per_device_train_batch_size=1,
            learning_rate=1e-4,
            logging_steps=1,
            save_strategy="no",
            bf16=on_gpu,
            use_cpu=not on_gpu,
        ),
        train_dataset=Dataset.from_dict({"text": [file.read_text(encoding="utf-8") for file in files]}),
        processing_class=AutoTokenizer.from_pretrained(options.model),
        peft_config=LoraConfig(target_modules=["q_proj", "v_proj"]),
    )
    msa_dist.prepare_trainer(trainer, cp=options.cp)
    trainer.train()

    trainer.model.merge_and_unload().save_pretrained(options.output)
    trainer.processing_class.save_pretrained(options.output)
    return trainer.state.log_history[-2]


if __name__ == "__main__":
    main()
