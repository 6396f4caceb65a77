"""Runs transformers' and TRL's trainers on tiny models, and makes the same step by hand in one process."""

import copy
import os
import traceback
from dataclasses import dataclass, field
from unittest import mock

import datasets
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
import trl
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.utils.rnn import pad_sequence

from msa_dist import convert, prepare_trainer
from msa_dist.integrations.deepspeed.internals import start_deepspeed
from msa_dist.models.sharded import gathered, whole
from tests.nn.families import family_model
from tests.nn.models import BLOCK, TOPK, VOCABULARY, dense_model, perturb, perturb_indexers, tokens

PAD, END = 0, 1
RECORDS = 8  # a step takes them all, so their order does not matter
# The first step has a rate of zero. This one lifts the second's update far above the weights' rounding.
RATE = 256.0
BETA = 0.1
INDEX_WEIGHT = 0.7


@dataclass
class Job:
    kind: str = "trainer"  # or sft, dpo
    engine: str = "ddp"  # or fsdp, zero1, zero2, zero3
    cp: int | None = 2  # None leaves prepare_trainer out
    strategy: str = "allgather"
    family: str = "llama"
    sizes: dict = field(default_factory=lambda: {"num_hidden_layers": 2})
    lora: bool = False
    frozen: bool = False
    device: str = "cpu"
    arguments: dict = field(default_factory=dict)
    subclass: type | None = None


def text(ids):
    return "".join(f"<{word}>" for word in ids)


def tokenizer():
    words = Tokenizer(models.WordLevel({text([word]): word for word in range(VOCABULARY)}))
    words.pre_tokenizer = pre_tokenizers.Split(">", "merged_with_previous")
    special = {"pad_token": text([PAD]), "eos_token": text([END])}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def records():
    """Of unequal lengths, so that any wrong weight of a micro-batch shows."""

    def words(length, seed):
        return (10 + tokens(length, seed=seed) % 80).tolist()

    return [
        {
            "prompt": words(12 + n, n),
            "chosen": [*words(27 + 4 * n, 100 + n), END],
            "rejected": [*words(50 - 4 * n, 200 + n), END],
        }
        for n in range(RECORDS)
    ]


def labelled(record, answer="chosen"):
    prompt = record["prompt"]
    return {"input_ids": prompt + record[answer], "labels": [-100] * len(prompt) + record[answer]}


def collate(rows):
    def padded(name, value):
        return pad_sequence([torch.tensor(row[name]) for row in rows], True, value)

    ids = padded("input_ids", PAD)
    return {"input_ids": ids, "labels": padded("labels", -100), "attention_mask": (ids != PAD).long()}


def dense_base(job):
    return dense_model(**job.sizes) if job.family == "llama" else family_model(job.family)


def model_of(job):
    forget_accelerator()
    settings = {"topk": TOPK, "block_size": BLOCK, "index_share": "FS", "index_loss_weight": INDEX_WEIGHT}
    # In float32, where an update can be held to one process's; the Triton kernels take only 16 bits.
    settings["backend"] = "torch"
    if job.family == "mistral":  # all its layers have a window
        del settings["index_share"]
    model = perturb_indexers(convert(dense_base(job), **settings))
    if job.frozen:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("indexer" in name)
    if job.lora:
        lora = LoraConfig(
            task_type="CAUSAL_LM",
            target_modules=["q_proj", "v_proj", "up_proj"],
            modules_to_save=["indexer"],
            init_lora_weights=False,
        )
        model = get_peft_model(model, lora)
    return model


def engine_arguments(job):
    if job.engine == "fsdp":
        return {"fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": False}}
    if job.engine.startswith("zero"):
        start_deepspeed()
        batch = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
        zero = {"zero_optimization": {"stage": int(job.engine[-1])}, "zero_allow_untested_optimizer": True}
        return {"deepspeed": batch | zero | {"gradient_clipping": "auto"}, "use_cpu": False}
    return {}


def forget_accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    for name in [name for name in os.environ if name.startswith(("ACCELERATE_", "FSDP_"))]:
        del os.environ[name]


def as_on_an_accelerator(job, config_class, arguments):
    """accelerate starts DeepSpeed and FSDP on accelerators only, though both run on the CPU too."""
    if job.device != "cpu" or job.engine == "ddp":
        return config_class(**arguments)
    with mock.patch.object(
        PartialState, "_prepare_backend", return_value=("gloo", DistributedType.MULTI_CPU)
    ):
        made = config_class(**arguments)
    if job.engine == "fsdp":
        PartialState().distributed_type = DistributedType.MULTI_GPU
    return made


def trainer_of(job, folder, model=None, **options):
    model = model_of(job) if model is None else model
    groups = (dist.get_world_size() if dist.is_initialized() else 1) // (job.cp or 1)
    arguments = {
        "output_dir": str(folder),
        "max_steps": 2,
        "warmup_steps": 1,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": RECORDS // (2 * groups),
        "gradient_checkpointing": False,
        "optim": "sgd",
        "learning_rate": RATE,
        "max_grad_norm": 0.0,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "use_cpu": job.device == "cpu",
        "bf16": False,
    }
    arguments |= engine_arguments(job) | job.arguments

    if job.kind == "trainer":
        classes = transformers.Trainer, transformers.TrainingArguments
        data, options = list(map(labelled, records())), {"data_collator": collate, **options}
    elif job.kind == "sft":
        classes = trl.SFTTrainer, trl.SFTConfig
        data = [{"prompt": text(x["prompt"]), "completion": text(x["chosen"])} for x in records()]
    else:
        classes = trl.DPOTrainer, trl.DPOConfig
        data = [{name: text(ids) for name, ids in record.items()} for record in records()]
        arguments["beta"] = BETA
        if not job.lora:
            options.setdefault("ref_model", perturb(dense_base(job), seed=3))
    if job.kind != "trainer":
        data, options = datasets.Dataset.from_list(data), {"processing_class": tokenizer(), **options}
    arguments = as_on_an_accelerator(job, classes[1], arguments)
    trainer = (job.subclass or classes[0])(
        model, args=arguments, train_dataset=data, eval_dataset=data, **options
    )
    return trainer if job.cp is None else prepare_trainer(trainer, cp=job.cp, strategy=job.strategy)


def weights_of(model):
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    with gathered(trained.values()):
        return {name: whole(p).detach().to("cpu", torch.float32, copy=True) for name, p in trained.items()}


class EvaluatesOnce(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_evaluate = state.global_step == 1


def run(job, folder, adjust=lambda trainer: None):
    """The second step's gradients as its update shows them, that step's log, and an evaluation before it."""
    model = model_of(job)
    before = weights_of(model)
    trainer = trainer_of(job, folder, model)
    trainer.add_callback(EvaluatesOnce)
    adjust(trainer)
    trainer.train()
    after, history = weights_of(trainer.model), trainer.state.log_history
    return {
        "gradients": {name: (before[name] - after[name]) / RATE for name in before},
        "log": [entry for entry in history if "loss" in entry][-1],
        "evaluation": next(entry for entry in history if "eval_loss" in entry),
    }


def run_each(jobs, folder):
    """One launch serves many tests, so a job that fails must not take the others with it."""
    results = {}
    for name, job in jobs.items():
        try:
            results[name] = run(job, folder / name)
        except Exception:
            results[name] = traceback.format_exc()
    return results


def _answer_log_probs(model, batch):
    output = model(batch["input_ids"], attention_mask=batch["attention_mask"])
    each = F.cross_entropy(output.logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:], reduction="none")
    return -each.sum(1), output.kl


def _reference_log_probs(job, model, batch):
    """The reference has the model's indexers. With peft it is the model as it was at first."""
    reference = copy.deepcopy(model)
    if not job.lora:
        reference.load_state_dict(perturb(dense_base(job), seed=3).state_dict(), strict=False)
    return _answer_log_probs(reference, batch)[0].detach()


def by_hand(job, index_weight=INDEX_WEIGHT):
    model = model_of(job)
    answers = ("chosen", "rejected") if job.kind == "dpo" else ("chosen",)
    batch = collate([labelled(record, answer) for answer in answers for record in records()])
    log_probs, kl = _answer_log_probs(model, batch)
    if job.kind == "dpo":
        chosen, rejected = (log_probs - _reference_log_probs(job, model, batch)).chunk(2)
        loss = -F.logsigmoid(BETA * (chosen - rejected)).mean()
    else:
        loss = -log_probs.sum() / (batch["labels"] != -100).sum()
    (loss if kl is None else loss + index_weight * kl).backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return {"gradients": gradients, "loss": loss.item(), "kl": 0.0 if kl is None else kl.item()}
