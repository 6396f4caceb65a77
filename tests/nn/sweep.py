"""Converts every causal-LM type of the installed transformers, and holds each against the unconverted model.

python -m tests.nn.sweep            # all of them on two ranks; rewrites the table in docs/families.md
python -m tests.nn.sweep TYPE ...   # prints what these give
"""

import copy
import re
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

from msa_dist import ContextParallel, convert, from_pretrained
from msa_dist.models.conversion import conversion_of
from msa_dist.models.temperature import has_temperature
from msa_dist.nn import fuse_layers, is_indexer_parameter, recompute_layers, reconfigure, tile_mlp
from tests.nn.families import CAUSAL, family_model, family_tokens
from tests.nn.models import BLOCK, gradients, packed_positions, perturb_indexers
from tests.ranks import run_ranks

PAGE = Path(__file__).parents[2] / "docs/families.md"
HEADING = "## Results\n\n"
REFUSALS = {
    "multi-head latent attention (MLA)": "MLA",
    "no attention, or attention outside transformers' interface": "no layer that uses|outside transformers",
    "soft-capped scores or a bias": "soft-capping|bias",
    "sparse attention of its own": "sparse attention of its own",
    "an encoder-decoder, or bidirectional attention": "encoder-decoder|bidirectional|is_causal",
}
TOLERANCE = 1e-4
LENGTH = 56
IDS = family_tokens(2, LENGTH)


def assert_close(actual, expected, what):
    """Relative to the largest entry. Some families rule tokens out with the lowest float."""
    usable = expected.abs() < 1e30
    error, size = (actual - expected)[usable].abs().max(), expected[usable].abs().max()
    assert error <= TOLERANCE * size, f"{what}: off by {error:.2g} of {size:.2g}"


def assert_same_gradients(actual, expected):
    """A key's bias has no true gradient, so no tensor counts as less than 1e-3 of the largest."""
    largest = max(grad.abs().max() for grad in expected.values())
    for name, grad in expected.items():
        if grad.abs().max() < torch.finfo(grad.dtype).eps * largest:  # the reference's own rounding of 0
            grad = torch.zeros_like(grad)
        error, size = (actual[name] - grad).abs().max(), max(grad.abs().max(), 1e-3 * largest)
        assert error <= TOLERANCE * size, f"{name}: off by {error:.2g} of {size:.2g}"


def unless_refused(check, refusal):
    try:
        check()
    except ValueError as error:
        if not re.search(refusal, str(error)):
            raise
        return False
    return True


def check_equals_the_original(model, original):
    expected, output = (each(input_ids=IDS, labels=IDS) for each in (original, model))
    assert_close(output.logits, expected.logits, "logits")
    assert_close(output.loss, expected.loss, "loss")
    expected.loss.backward()
    output.loss.backward()
    found = gradients(model)
    assert_same_gradients(
        found, {n: x for n, x in gradients(original).items() if not is_indexer_parameter(n)}
    )
    assert all(found[name].any() for name in model.state_dict() if is_indexer_parameter(name))

    mask = torch.ones_like(IDS)
    mask[0, :9], mask[1, -13:] = 0, 0
    with torch.no_grad():
        expected, output = (
            each(input_ids=IDS, attention_mask=mask, use_cache=False) for each in (original, model)
        )
        if any(map(has_temperature, original.modules())):  # which transformers raises with the left padding
            expected.logits[0, 9:] = original(input_ids=IDS[:1, 9:]).logits[0]
    assert_close(output.logits[mask.bool()], expected.logits[mask.bool()], "padded logits")


def check_chunked_loss(model):
    """In float64, since a recurrence's own backward magnifies float32's rounding in the head to 1e-4."""
    model, results = copy.deepcopy(model).double(), []
    model.set_experts_implementation("eager")  # the others take no float64
    for return_logits in (False, True):
        loss = model(input_ids=IDS, labels=IDS, return_logits=return_logits).loss
        loss.backward()
        results.append({"loss": loss, **gradients(model)})
    assert_same_gradients(*results)


def check_recomputation(model):
    """On a copy, with all that saves memory or time and claims the same gradients."""
    # In their own order, one of the tokens ties two of Aria's experts to 1e-6, which rounding then decides.
    model, ids = copy.deepcopy(model).train(), IDS.flip(1)

    def step():
        torch.manual_seed(0)
        loss = model(input_ids=ids, labels=ids, kl_scale=1.0).loss
        loss.backward()
        return {"loss": loss, **gradients(model)}

    expected = step()
    fuse_layers(model)
    unless_refused(lambda: tile_mlp(model, 2), "cannot run in tiles")
    for settings in ({"keep_gib": 3e-4}, {"offload": True, "input_every": 3, "keep_host_gib": 6e-5}):
        if unless_refused(lambda x=settings: recompute_layers(model, **x), "gradient checkpointing"):
            assert_same_gradients(step(), expected)


@torch.no_grad()
def check_packing(model):
    packed = model(input_ids=IDS.view(1, -1), position_ids=packed_positions([LENGTH] * 2)).logits
    assert_close(packed.view(2, LENGTH, -1), model(input_ids=IDS).logits, "packed logits")


def check_sharding(model):
    """One document, since two equal ones would go to a rank each."""
    layout = ContextParallel().layout([0, LENGTH], BLOCK)
    batch = layout.shard_batch({"input_ids": IDS[0]})
    del batch["shift_labels"], batch["num_items_in_batch"]
    logits = layout.unshard(model(**batch).logits, dim=1)
    logits.sin().mean().div(2).backward()
    shares = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}
    for share in shares.values():
        dist.all_reduce(share)
    model.zero_grad()
    expected = model(input_ids=IDS[:1]).logits
    expected.sin().mean().backward()
    assert_close(logits, expected, "sharded logits")
    assert_same_gradients(shares, gradients(model))


@torch.no_grad()
def check_generation(model):
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    options |= {
        "return_dict_in_generate": True,
        "output_logits": True,
        "attention_mask": torch.ones_like(IDS),
    }
    cached, uncached = (
        model.generate(input_ids=IDS, use_cache=use, **options).logits for use in (True, False)
    )
    assert_close(torch.stack(cached), torch.stack(uncached), "generated logits")


@torch.no_grad()
def check_saving(model):
    with tempfile.TemporaryDirectory() as folder:
        # transformers saves on rank 0 only, and then waits for the others.
        folders = [folder]
        dist.broadcast_object_list(folders)
        model.save_pretrained(folders[0])
        dist.barrier()
        loaded = from_pretrained(folders[0], attn_implementation="eager")
        dist.barrier()
        assert type(loaded) is type(model)
        assert_close(loaded(input_ids=IDS).logits, model(input_ids=IDS).logits, "loaded logits")


def examine(model_type, multimodal=False):
    """What the family can do. Raises if it converts and then differs."""
    try:
        original = family_model(model_type, multimodal).eval()
    except Exception as error:
        return {"untried": repr(error)}
    try:
        model = convert(copy.deepcopy(original), block_size=BLOCK)
    except ValueError as error:
        return {"untried" if "cannot be examined" in str(error) else "refused": str(error)}
    windows = conversion_of(model).anatomy.windows
    assert all(window <= LENGTH - BLOCK for window in windows), f"windows of {windows} would go untested"
    check_equals_the_original(model, original)
    perturb_indexers(model)  # a new one may equal its layer, which leaves only rounding as its gradient
    check_recomputation(model)  # with every block, since rounding may turn a tie between two
    reconfigure(model, topk=2)
    check_generation(model)
    check_saving(model)
    return {
        "chunks": unless_refused(
            lambda: check_chunked_loss(model), "loss of its own|scale or cap|plain Linear"
        ),
        "packs": unless_refused(lambda: check_packing(model), "cannot keep packed documents apart"),
        "shards": unless_refused(lambda: check_sharding(model), "cannot run under context parallelism"),
    }


def examine_all(model_types, multimodal_types=()):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results = {}
    for model_type in (*model_types, *multimodal_types):
        try:
            results[model_type] = examine(model_type, model_type in multimodal_types)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            results[model_type] = {"differs": f"{error!r} at {Path(place.filename).name}:{place.lineno}"}
        if dist.get_rank() == 0:
            print(model_type, results[model_type], flush=True)
    return results


def outcome(result):
    if "refused" in result:
        known = (name for name, pattern in REFUSALS.items() if re.search(pattern, result["refused"]))
        return f"refused: {next(known, 'for another reason, which the error names')}"
    if "shards" not in result:
        return "not tried: no tiny model of it could be built and run"
    if result["shards"]:
        return "converts, packs and shards"
    return (
        "converts and packs, but does not shard"
        if result["packs"]
        else "converts, but neither packs nor shards"
    )


def table(results):
    groups = defaultdict(list)
    for model_type, result in sorted(results.items()):
        groups[outcome(result)].append(model_type + "†" * (result.get("chunks") is False))
    order = sorted(
        groups, key=lambda name: (name.startswith("not"), name.startswith("ref"), -len(groups[name]))
    )
    rows = [f"| {name} | {len(groups[name])} | {', '.join(groups[name])} |" for name in order]
    converting = sum("shards" in result for result in results.values())
    summary = f"{converting} of the {len(results)} types in transformers {transformers.__version__} convert."
    return "\n".join([summary, "", "| outcome | count | `model_type` |", "|---|---|---|", *rows, ""])


def main(model_types):
    results = run_ranks(2, examine_all, model_types or list(CAUSAL), timeout=3600)[0]
    if wrong := [model_type for model_type, result in results.items() if "differs" in result]:
        sys.exit(f"These convert and then differ: {', '.join(wrong)}")
    if not model_types:
        PAGE.write_text(f"{PAGE.read_text().partition(HEADING)[0]}{HEADING}{table(results)}")


if __name__ == "__main__":
    main(sys.argv[1:])
