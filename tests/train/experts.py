"""Small mixtures of experts, and their training written plainly for one process."""

import torch
import transformers
from torch.nn.utils import parametrize

from msa_dist import convert
from msa_dist.checkpoints.checkpoint import newest_checkpoint
from msa_dist.nn import is_indexer_parameter
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.train.trainer import Trainer
from tests.nn.models import M3, perturb, tiny_config
from tests.train.runs import clip_apart, options, read_metrics, whole_batch

EXPERTS, TOPK = 8, 2
_COMMON = {"vocab_size": 261, "head_dim": 16, "num_experts_per_tok": TOPK, "router_aux_loss_coef": 0.3}
_FAMILIES = {
    M3: {
        "intermediate_size": 24,
        "num_local_experts": EXPERTS,
        "routed_scaling_factor": 2.0,
        "mlp_layer_types": ["dense", "dense", "sparse", "sparse"],  # so a first stage has no experts
    },
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": 24, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": EXPERTS},
}
SPARSITY = {"block_size": 16, "topk": 2, "index_heads": 2, "index_loss_weight": 0.7}
ROUTER_LOSS = {"model.config": {"output_router_logits": True}}


def base_config(family, **changes):
    return tiny_config(family, **_COMMON | _FAMILIES[family] | changes)


def write_base(family, folder, **changes):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(base_config(family, **changes))
    perturb(model, 1)
    for name, bias in model.named_buffers():
        if name.endswith("correction_bias"):
            bias.normal_(std=0.1)[0] = -5  # which starves that expert
    model.save_pretrained(folder / family)


def write_multimodal(folder, **changes):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = base_config(M3, **changes).to_dict()
    config = transformers.AutoConfig.for_model(
        "minimax_m3_vl", vision_config=vision, text_config=text, projector_hidden_size=32
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(
        folder, max_shard_size="50KB"
    )
    return folder


def expert_options(inputs, family, output_dir, changes=()):
    """Clipping is at work in every step. The rate makes even a norm's update large beside its rounding."""
    pattern = "DFFS" if family == M3 else "FSFS"
    own = {"model.path": inputs / family, "model.index_share": pattern, "train.clip": 0.5, "train.lr": 1.5}
    return options(inputs, output_dir, own | dict(changes))


class Adapted(torch.nn.Module):
    def __init__(self, down, up, scale):
        super().__init__()
        self.down, self.up, self.scale = torch.nn.Parameter(down), torch.nn.Parameter(up), scale

    def forward(self, weight):
        return weight + self.scale * self.up @ self.down


class PlainExpertsRun:
    """transformers' own experts and router loss, with each step as one batch.

    `adapters` is a run whose checkpoint holds LoRA's first values.
    """

    def __init__(self, arguments, adapters=None):
        alone = ["--parallel.cp=1", "--warmup.cp=1", "--parallel.pipeline=1", "--parallel.ep=1"]
        recipe = parse_recipe([*arguments, *alone])
        train, warmup, stream = recipe.train, recipe.warmup, Trainer(recipe).stream
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            recipe.model.path, experts_implementation="eager", **(recipe.model.config or {})
        )
        convert(self.model, index_share=recipe.model.index_share, **SPARSITY).train()
        self.weights = dict(self.model.named_parameters())
        if adapters:
            self._adapt(newest_checkpoint(adapters), recipe.model.lora)
        self.biases = {name: x for name, x in self.model.named_buffers() if name.endswith("correction_bias")}
        self.initial = {name: x.detach().clone() for name, x in (self.weights | self.biases).items()}
        load, self.metrics, position = self._watch_load(), [], 0
        for step in range(1, train.steps + 1):
            dense = step <= warmup.steps
            frozen = dense and warmup.freeze_backbone
            trained = {
                name: x for name, x in self.weights.items() if is_indexer_parameter(name) or not frozen
            }
            sequences, position = stream.take(position, train.batch_size, train.seq_len)
            output = self.model(**whole_batch(stream, sequences), dense=dense)
            self.model.zero_grad()
            output.loss.backward()
            norms = clip_apart(trained, train.clip)
            relative = torch.stack([counts / counts.mean() for counts in load.values()])
            with torch.no_grad():
                for name, weight in trained.items():
                    weight -= weight.grad * (train.indexer_lr if is_indexer_parameter(name) else train.lr)
                for bias, share in zip(self.biases.values(), relative, strict=False):
                    bias += (not frozen) * train.routing_bias_rate * (1 - share).sign()
            figures = {"loss": output.lm_loss, "kl": output.kl}
            figures |= {"expert_load_max": relative.max(), "expert_load_min": relative.min()}
            figures |= {"router_loss": output.aux_loss} if output.get("aux_loss") is not None else {}
            self.metrics.append({name: value.item() for name, value in figures.items()} | norms)

    def _watch_load(self):
        load = {}

        def count(module, inputs):
            load[module] = inputs[1].flatten().bincount(minlength=EXPERTS).float()

        for name, module in self.model.named_modules():
            if name.endswith(".experts"):
                module.register_forward_pre_hook(count)
        return load

    def _adapt(self, checkpoint, lora):
        self.weights = {name: x for name, x in self.weights.items() if is_indexer_parameter(name)}
        for name in [key.removeprefix("weights/") for key in checkpoint.shapes if "lora_A" in key]:
            path, _, leaf = name.partition(".lora_A")
            names = name, name.replace("lora_A", "lora_B")
            adapter = Adapted(*(checkpoint.read("weights", x) for x in names), lora.alpha / lora.rank)
            weight = leaf[1:] if path.endswith("experts") else "weight"
            parametrize.register_parametrization(self.model.get_submodule(path), weight, adapter)
            self.weights |= dict(zip(names, (adapter.down, adapter.up), strict=True))

    def assert_same_run(self, output_dir, rtol=1e-4):
        for line, expected in zip(read_metrics(output_dir), self.metrics, strict=True):
            torch.testing.assert_close({name: line[name] for name in expected}, expected, rtol=rtol, atol=0)
        checkpoint = newest_checkpoint(output_dir)
        for name, weight in (self.weights | self.biases).items():
            update, error = weight.detach() - self.initial[name], checkpoint.read("weights", name) - weight
            assert error.norm() <= rtol * update.norm(), (
                f"{name} is off by {error.norm() / update.norm():.1e}"
            )
