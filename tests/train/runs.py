"""Small recipes, ways to run them, and the same training written plainly for one process."""

import gc
import json
import math
import random

import torch
import transformers

from msa_dist import convert
from msa_dist.checkpoints.checkpoint import newest_checkpoint
from msa_dist.errors import UserError
from msa_dist.nn import is_indexer_parameter
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.train.trainer import Trainer, prepared

# No size but the vocabulary's is a multiple of 3, and the vocabulary's is odd: partitions need padding.
ARCHITECTURE = {
    "model_type": "llama",
    "vocab_size": 261,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "initializer_range": 0.2,
    "tie_word_embeddings": True,
}
SPARSITY = {"block_size": 16, "topk": 2, "index_heads": 2, "index_share": "FSF", "index_loss_weight": 0.7}
NORMS = ("grad_norm", "backbone_grad_norm", "indexer_grad_norm")


def write_inputs(folder):
    """A pretrained model, and documents of unequal length whose first tokens are not labelled."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**ARCHITECTURE)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    rng = random.Random(0)
    with (folder / "data.jsonl").open("w") as file:
        for _ in range(40):
            ids = [rng.randrange(3, 30) for _ in range(rng.choice([5, 21, 50, 61, 90]))]
            masked = rng.randrange(len(ids)) * (len(ids) < 64)  # the longest are cut, so they have no prompt
            print(json.dumps({"input_ids": ids, "labels": [-100] * masked + ids[masked:]}), file=file)


def options(inputs, output_dir, changes=()):
    """A command line: a warm-up step and two sparse ones of plain SGD, unless `changes` say otherwise."""
    settings = {
        "output_dir": output_dir,
        "model.path": inputs / "model",
        "model.tokenizer": "bytes",
        **{f"model.{key}": value for key, value in SPARSITY.items()},
        "data.path": inputs / "data.jsonl",
        "data.cache_dir": inputs / "cache",
        "data.packing": "whole",
        "train.steps": 3,
        "train.seq_len": 64,
        "train.batch_size": 4,
        "train.micro_batch_size": 4,
        "train.optimizer": "sgd",
        "train.lr": 0.1,
        "train.indexer_lr": 0.5,
        "train.clip": 0,
        "train.schedule": "constant",
        "train.ramp_steps": 0,
        "warmup.steps": 1,
        "warmup.freeze_backbone": False,
        "eval.every": 0,
        "parallel.device": "cpu",
        # By default ZeRO-3 would leave weights this small whole.
        "parallel.deepspeed": {"zero_optimization": {"stage3_param_persistence_threshold": 0}},
        **dict(changes),
    }
    if not settings.get("stages"):
        settings.setdefault("warmup.batch_size", settings["train.batch_size"])
    as_text = {key: json.dumps(x) if isinstance(x, dict | list | None) else x for key, x in settings.items()}
    return [f"--{key}={value}" for key, value in as_text.items()]


def run_each(command_lines):
    """For `run_ranks`: starting the ranks takes longer than a run."""
    gc.freeze()  # DeepSpeed collects often, and would walk all the imported modules every time
    for arguments in command_lines:
        assert prepared(parse_recipe(arguments)).run() == 0


def outcome_of(arguments):
    """The run's message, or "finished"."""
    try:
        run_each([arguments])
    except UserError as error:
        return str(error)
    return "finished"


def read_metrics(output_dir, key=None):
    lines = [json.loads(line) for line in (output_dir / "metrics.jsonl").read_text().splitlines()]
    return lines if key is None else [line[key] for line in lines]


def assert_same_metrics(output_dir, expected, rtol=1e-5):
    lines = read_metrics(output_dir)
    assert [line["step"] for line in lines] == list(range(1, len(expected) + 1))
    for key in ("loss", "kl", *NORMS, "eval_loss", "eval_kl"):
        if key in NORMS[1:] and key not in expected[0]:  # the stored runs have only the whole norm
            continue
        torch.testing.assert_close(
            [line.get(key, 0.0) for line in lines],
            [line.get(key, 0.0) for line in expected],
            rtol=rtol,
            atol=0,
            msg=lambda text, key=key: f"{key}: {text}",
        )


def whole_batch(stream, sequences):
    batch = stream.read(sequences)
    lengths = torch.tensor(batch.pop("cu_seqlens")).diff()
    return batch | {"position_ids": torch.cat([torch.arange(length) for length in lengths])[None]}


def clip_apart(weights, limit):
    parts = (
        [x for name, x in weights.items() if is_indexer_parameter(name) == kind] for kind in (False, True)
    )
    norms = [torch.nn.utils.clip_grad_norm_(part, limit or torch.inf).item() for part in parts]
    return dict(zip(NORMS, [math.hypot(*norms), *norms], strict=True))


class PlainRun:
    """No DeepSpeed, no layout, no fast path: each step is one batch, and its loss is the model's own."""

    def __init__(self, arguments):
        recipe = parse_recipe([*arguments, "--parallel.cp=1", "--warmup.cp=1", "--parallel.pipeline=1"])
        train, warmup, stream = recipe.train, recipe.warmup, Trainer(recipe).stream
        rounded = torch.bfloat16 if recipe.model.dtype == "bfloat16" else torch.float32
        dense_model = transformers.AutoModelForCausalLM.from_pretrained(recipe.model.path, dtype=rounded)
        self.model = convert(dense_model, **SPARSITY).float()
        weights = dict(self.model.train().named_parameters())
        self.initial = {name: weight.detach().clone() for name, weight in weights.items()}
        self.metrics, position, optimizer = [], 0, None
        for step in range(1, train.steps + 1):
            dense = step <= warmup.steps
            if optimizer is None or (warmup.freeze_backbone and step == warmup.steps + 1):
                for name, weight in weights.items():
                    weight.requires_grad_(
                        is_indexer_parameter(name) or not (dense and warmup.freeze_backbone)
                    )
                optimizer = _optimizer(weights, train)
            seq_len = warmup.seq_len if dense and warmup.seq_len else train.seq_len
            sequences, position = stream.take(position, train.batch_size, seq_len)
            output = self.model(**(batch := whole_batch(stream, sequences)), dense=dense)
            self.loss(output, batch, frozen=dense and warmup.freeze_backbone).backward()
            norms = clip_apart(weights, train.clip)
            optimizer.step()
            optimizer.zero_grad()
            self.metrics.append({"loss": output.lm_loss.item(), "kl": output.kl.item(), **norms})

    def loss(self, output, batch, frozen):
        return output.loss

    def assert_same_updates(self, output_dir, rtol=1e-4):
        """Tensor by tensor, so that the indexers cannot hide behind the backbone."""
        checkpoint = newest_checkpoint(output_dir)
        assert any(map(is_indexer_parameter, self.initial))
        for name, weight in self.model.named_parameters():
            update = weight.detach() - self.initial[name]
            error = (checkpoint.read("weights", name) - weight.detach()).norm() / update.norm()
            assert error <= rtol, f"{name}: the update is off by {error:.1e} of its size"


def _optimizer(weights, train):
    fast = ("self_attn.q_proj.weight", "self_attn.k_proj.weight")
    backbone_lr = {name: (name.endswith(fast) and train.qk_lr) or train.lr for name in weights}
    groups = [
        {
            "params": [weight],
            "lr": train.indexer_lr if is_indexer_parameter(name) else backbone_lr[name],
            "weight_decay": train.weight_decay if weight.dim() > 1 else 0.0,
        }
        for name, weight in weights.items()
    ]
    return (
        torch.optim.SGD(groups) if train.optimizer == "sgd" else torch.optim.AdamW(groups, betas=train.betas)
    )
