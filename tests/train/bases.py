"""Tiny checkpoints in the forms that are published, and runs on them that plain transformers can repeat."""

import json

import safetensors.torch
import torch
import transformers

from tests.nn.families import family_model
from tests.train.runs import options

BATCH = torch.randint(3, 60, (2, 64), generator=torch.Generator().manual_seed(0))
RATE, STEPS = 0.05, 2
MTP = "mtp.layers.0.eh_proj.weight"
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_TOWER = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
_PARTICULAR = {
    "qwen3_vl_moe": {
        "text_config": {"rope_parameters": _MROPE},
        "vision_config": {"deepstack_visual_indexes": [1]},
    },
    "gemma4": {"vision_config": _TOWER | {"head_dim": 16, "intermediate_size": 32}},
}
_ROUTED = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
_PARTICULAR["gemma4_moe"] = _PARTICULAR["gemma4"] | {"text_config": _ROUTED}


def tensors(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {key: x.clone() for file in files for key, x in safetensors.torch.load_file(file).items()}


def rewrite(folder, weights, **config):
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))


def save(model, folder):
    model.save_pretrained(folder)
    transformers.ByT5Tokenizer(extra_ids=0).save_pretrained(folder)
    return folder


def write_multimodal(family, folder):
    changes, family = _PARTICULAR.get(family, {}), family.replace("gemma4_moe", "gemma4")
    text = {"vocab_size": 261, **changes.get("text_config", {})}
    text |= {"vocab_size_per_layer_input": 261} if family == "gemma4" else {}
    model = family_model(family, multimodal=True, **changes | {"text_config": text})
    for name, weight in model.named_parameters():
        if family == "gemma4" and "norm.weight" in name:  # or rounding alone would change its training
            weight.data /= 4
    weights = tensors(save(model, folder))
    for name, weight in model.state_dict().items():
        if ".mlp.experts." in name and family.startswith("qwen"):  # published stacked, and Qwen3-VL's turned
            weights = {
                key: x for key, x in weights.items() if not key.partition(".experts.")[2][:1].isdigit()
            }
            weights[name] = weight.mT.contiguous() if family == "qwen3_vl_moe" else weight
    rewrite(folder, weights | ({MTP: torch.randn(4, 4)} if family.startswith("qwen3_5") else {}))
    (folder / "preprocessor_config.json").write_text('{"patch_size": 2}')
    return folder


def plain_run(base, output_dir, changes=()):
    """The options of a run whose every step is SGD on `BATCH`, with every block selected."""
    data = base.parent / "batch.jsonl"
    data.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in BATCH.tolist()))
    own = {"model.path": base, "data.path": data, "data.packing": "concatenate", "model.topk": 4}
    own |= {"model.index_share": None, "model.index_heads": None, "parallel.cp": 1, "warmup.cp": 1}
    own |= {"train.batch_size": 2, "train.micro_batch_size": 1, "train.lr": RATE, "train.steps": STEPS}
    return options(base.parent, output_dir, own | dict(changes))


def plainly_trained(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    for _ in range(STEPS):
        model(input_ids=BATCH, labels=BATCH, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def plainly_loaded(folder, auto=transformers.AutoModelForCausalLM, **options):
    options.setdefault("attn_implementation", None)  # an export's own is refused
    model, report = auto.from_pretrained(
        folder, dtype=torch.float32, use_kernels=False, output_loading_info=True, **options
    )
    assert not report["missing_keys"]
    assert all(".indexer." in key for key in report["unexpected_keys"])
    return model


@torch.no_grad()
def logits(model, **keywords):
    return model(input_ids=BATCH, use_cache=False, **keywords).logits
