"""What each real rank reads and holds while the trainer builds its model."""

import contextlib
import functools
import re
from collections import Counter
from unittest import mock

import pytest
import safetensors
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file

from msa_dist import convert, from_pretrained
from msa_dist.models.sharded import gathered, is_expert
from msa_dist.recipe.parsing import parse_recipe
from msa_dist.train.trainer import Trainer
from tests.nn.models import M3, perturb
from tests.plan.dry_run import Meter
from tests.ranks import run_ranks
from tests.train.experts import EXPERTS, write_base, write_multimodal
from tests.train.runs import ARCHITECTURE, SPARSITY, options, outcome_of, run_each

pytestmark = pytest.mark.slow

RANKS, LAYERS = 4, 8
# Wide MLPs, so that the layers outweigh all else.
LLAMA = ARCHITECTURE | {"num_hidden_layers": LAYERS, "intermediate_size": 2048}
WIDE_M3 = {"num_hidden_layers": LAYERS, "intermediate_size": 128, "shared_intermediate_size": 1024}
WIDE_M3 |= {"mlp_layer_types": ["sparse"] * LAYERS, "layer_types": ["minimax_m3_sparse"] * LAYERS}
LORA = {"model.lora.rank": 2}
EXPERT_LORA = LORA | {"model.lora.targets": ["q_proj", "experts"]}
STAGES, ZERO3 = {"parallel.pipeline": RANKS}, {"parallel.zero_stage": 3}
CASES = {
    "stages": ("llama", STAGES | LORA),
    "zero3": ("llama", ZERO3),
    "resumed-stages": ("llama", STAGES | LORA),
    "converted-stages": ("converted", STAGES),
    "converted-zero3": ("converted", ZERO3),
    "m3-stages": (M3, STAGES),
    "m3-stages-ep": (M3, {"parallel.pipeline": 2, "parallel.ep": 2} | EXPERT_LORA),
    "m3-zero3": (M3, ZERO3),
    "m3-zero3-ep": (M3, ZERO3 | {"parallel.ep": 2}),
    "multimodal-stages": ("multimodal", STAGES),
    "multimodal-zero3": ("multimodal", ZERO3),
}
USUAL = "stages", "m3-stages-ep", "m3-zero3-ep"
DAMAGED = {"damaged-stages": ("qwen3_moe", STAGES), "damaged-zero3": ("qwen3_moe", ZERO3)}


class CountedFile:
    """safetensors' own, which notes the bytes of each tensor that it hands out."""

    def __init__(self, file, read, key=None):
        self.file, self.read, self.key = file, read, key

    def __getattr__(self, name):
        return getattr(self.file, name)

    def get_slice(self, key):
        return CountedFile(self.file.get_slice(key), self.read, key)

    def get_tensor(self, key):
        return self.get_slice(key)[...]

    def __getitem__(self, rows):
        values = self.file[rows]
        self.read.append((self.key, values.nbytes))
        return values


class Allocations(Meter):
    """Computes and sends for real. It does not see what loading's own threads map from the files."""

    def _compute(self, operation, args, kwargs):
        return operation(*args, **kwargs)

    _communicate = _compute


class Built(Exception):
    pass


class StoppedTrainer(Trainer):
    def _build_model(self):
        self.read, safe_open = [], safetensors.safe_open

        def counted(*args, **kwargs):
            return CountedFile(safe_open(*args, **kwargs), self.read)

        with (
            mock.patch("safetensors.safe_open", counted),
            mock.patch("transformers.modeling_utils.safe_open", counted),
            Allocations() as allocations,
        ):
            super()._build_model()
        self.peak = allocations.peak
        raise Built


def built(arguments):
    trainer = StoppedTrainer(parse_recipe(arguments))
    with contextlib.suppress(Built):
        trainer.run()
    return trainer


def differing_weights(trainer):
    """From those of the whole base, as one process loads it."""
    path, ep = trainer.recipe.model.path, trainer.recipe.parallel.ep
    load = transformers.AutoModelForCausalLM.from_pretrained if path.endswith("llama") else from_pretrained
    whole, same = load(path).state_dict(), {}
    for name, weight in trainer.model.state_dict(keep_vars=True).items():
        if (expected := whole.get(name.replace(".base_layer", ""))) is not None:
            expected = expected.chunk(ep)[dist.get_rank() % ep] if is_expert(weight) else expected
            with gathered([weight]):
                same[name] = torch.equal(weight, expected)
    assert same
    return [name for name in same if not same[name]]


def measure(lines):
    results = {}
    for name, arguments in lines.items():
        if "resumed" in name:
            run_each([[*arguments, "--train.steps=1"]])
        if "damaged" in name:
            results[name] = outcome_of(arguments)
            continue
        trainer = built(arguments)
        results[name] = {"read": trainer.read, "peak": trainer.peak}
        results[name]["differing"] = [] if "resumed" in name else differing_weights(trainer)
    return results


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    llama = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**LLAMA))
    perturb(llama, 0).save_pretrained(folder / "llama")
    perturb(convert(llama, **SPARSITY | {"index_share": "F"}), 1).save_pretrained(folder / "converted")
    write_base(M3, folder, **WIDE_M3)
    write_multimodal(folder / "multimodal", **WIDE_M3)
    write_base("qwen3_moe", folder)
    tensors = load_file(folder / "qwen3_moe/model.safetensors")
    del tensors["model.layers.2.self_attn.o_proj.weight"]
    save_file(tensors, folder / "qwen3_moe/model.safetensors")
    return folder


@pytest.fixture(scope="module")
def measured(inputs, bases):
    def line(name, base, changes):
        own = {"model.path": bases / base, "model.index_share": "F"}
        return options(inputs, bases / name, own | changes)

    @functools.cache
    def launch(usual):
        cases = {name: case for name, case in (CASES | DAMAGED).items() if (name in USUAL) == usual}
        return run_ranks(
            RANKS, measure, {name: line(name, *case) for name, case in cases.items()}, timeout=800
        )

    return lambda name: [results[name] for results in launch(name in USUAL)]


def stored_sizes(folder):
    """Of the text model."""
    tensors = {key: x for path in folder.glob("*.safetensors") for key, x in load_file(path).items()}
    return [(key, x.nbytes) for key, x in tensors.items() if not re.search("vision|projector|merge", key)]


def share_of(key, rank, stages, ep, tied):
    """Of a stored tensor, which holds one expert's matrix or those of all."""
    stage = rank * stages // RANKS
    first, last = stage == 0, stage == stages - 1
    if not (layer := re.search(r"layers\.(\d+)\.", key)):
        return first or (tied and last) if "embed_tokens" in key else last
    own = int(layer[1]) * stages // LAYERS == stage
    if expert := re.search(r"\.experts\.(\d+)\.", key):
        return own and int(expert[1]) * ep // EXPERTS == rank % ep
    return own / ep if ".experts." in key else own


def added_up(reads):
    """Without the routers and their biases, which may be buffers that every rank has."""
    sizes = Counter()
    for key, size in reads:
        sizes[key] += size * (not re.search(r"bias|\.gate\.", key))
    return +sizes


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[] if x in USUAL else pytest.mark.long) for x in CASES]
)
def test_a_rank_reads_and_holds_only_its_share(name, bases, measured):
    (base, changes), ranks = CASES[name], measured(name)
    sizes, reads = added_up(stored_sizes(bases / base)), [added_up(rank["read"]) for rank in ranks]
    whole = sizes.total()
    if "resumed" in name:
        assert not any(reads)
    elif "stages" in name:
        spread = changes["parallel.pipeline"], changes.get("parallel.ep", 1), base in ("llama", "converted")
        for rank, read in enumerate(reads):
            assert read == added_up((key, size * share_of(key, rank, *spread)) for key, size in sizes.items())
    else:
        assert sum(reads, Counter()) == sizes
        assert max(read.total() for read in reads) < 1.05 * whole / RANKS
    assert not any(rank["differing"] for rank in ranks)
    # Under ZeRO-3 a rank has its partition, the weights that it has read and fused, and one that is gathered.
    assert max(rank["peak"] for rank in ranks) < (2.2 if "zero3" in name else 1.1) * whole / RANKS


@pytest.mark.long
@pytest.mark.parametrize("name", DAMAGED)
def test_a_weight_that_one_rank_misses_stops_them_all(name, measured):
    for outcome in measured(name):
        assert "lacks 1 of the model's weights, such as model.layers.2.self_attn.o_proj.weight" in outcome
