"""Converts SmolLM2-135M with the msa-dist commands, and measures it on held-out code and prose.

python -m benchmarks.conversion_quality runs/quality --output benchmarks/results/conversion_quality.json

The text is the running Python's own: source files, and the language reference in pydoc_data. The same command
goes on after the last stage that finished.
"""

import argparse
import json
import math
import random
import shlex
import subprocess
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean
from typing import Any

from msa_dist import select_blocks
from msa_dist.data import load_tokenizer
from msa_dist.data.files import standard_library_files
from msa_dist.evaluate.layers import LayerProbe
from msa_dist.evaluate.options import SetupOptions
from msa_dist.evaluate.recall import RECALLS
from msa_dist.evaluate.setup import Setup
from msa_dist.nn import LayerTrace
from msa_dist.recipe.keys import DataRecipe

RECIPE = Path(__file__).parents[1] / "launch/recipes/smollm2-convert.yaml"
MODEL = "HuggingFaceTB/SmolLM2-135M"
LENGTH = 2048
SPARSITY = ("--topk", 16, "--block_size", 32)
INDEXERS = 7  # of 30 layers


def write_texts(folder: Path) -> None:
    """The first tokens of long texts, each text in one set only. No prose is trained on."""
    tokenizer = load_tokenizer(MODEL)

    def openings(texts: Iterable[str]) -> Iterator[list[int]]:
        encoded = (tokenizer(text, truncation=True, max_length=LENGTH)["input_ids"] for text in texts)
        return (ids for ids in encoded if len(ids) == LENGTH)

    # The encodings are tables that a program wrote.
    files = [file for file in standard_library_files() if file.parent.name not in ("pydoc_data", "encodings")]
    reference = sorted(set(topics.values()))
    random.Random(0).shuffle(files)
    random.Random(0).shuffle(reference)
    code, prose = openings(file.read_text(encoding="utf-8") for file in files), openings(reference)
    folder.mkdir(parents=True)
    for name, source, count in (("prose", prose, 3), ("code", code, 5), ("warm-up", code, 64)):
        lines = [json.dumps({"input_ids": ids}) + "\n" for ids in islice(source, count)]
        (folder / f"{name}.jsonl").write_text("".join(lines))


def run(result: Path, *command: Any) -> None:
    finished = result.with_name(f"{result.name}.finished")
    if not finished.exists():
        words = [str(word) for word in command]
        print("msa-dist", shlex.join(words), flush=True)
        subprocess.run([sys.executable, "-m", "msa_dist", *words], check=True)
        finished.touch()


def warm_up(folder: Path, name: str, *options: Any) -> Path:
    exported, training = folder / name, folder / f"{name}-run"
    data = ("--data.path", folder / "text/warm-up.jsonl")
    run(training, "train", "--config", RECIPE, *data, "--output_dir", training, *options)
    run(exported, "export", training, exported)
    return exported


def search(folder: Path) -> dict[str, Any]:
    result = folder / "search.json"
    data = ("--data.path", folder / "text/warm-up.jsonl", "--sequences", 1)
    goal = ("--indexers", INDEXERS, "--lazy", "true", "--output", result)
    # A quarter of the length and of the blocks, since the search takes a pass for every candidate.
    run(result, "search-share", MODEL, "--seq_len", 512, "--topk", 4, "--block_size", 32, *data, *goal)
    return json.loads(result.read_text())


def measure(folder: Path, name: str, model: Path | str, *options: Any) -> dict[str, Any]:
    """In float32, on the code and on the prose."""
    reports = {}
    for text in ("code", "prose"):
        result = folder / f"{name}-on-{text}/eval.json"
        data = ("--data.path", folder / f"text/{text}.jsonl", "--dtype", "float32", "--passkey.trials", 0)
        run(result, "eval", model, *SPARSITY, *data, "--output_dir", result.parent, *options)
        report = json.loads(result.read_text())
        reports[text] = {
            key: report[key] for key in ("pattern", "sequences", "loss", "mean") if key in report
        }
    return reports


def measure_fp8(folder: Path, model: Path) -> dict[str, dict[str, float]]:
    """The recalls of bf16 and of FP8 selection, from the same activations of three held-out texts."""
    data = DataRecipe(path=[str(folder / f"text/{text}.jsonl") for text in ("code", "prose")])
    setup = Setup(SetupOptions(model=str(model), dtype="float32", data=data))
    runner = setup.start()
    probes = {name: LayerProbe(runner.model, 256, runner.device) for name in ("bf16", "fp8")}

    def observer(trace: LayerTrace) -> None:
        index = trace.index_q.bfloat16(), trace.index_k.bfloat16()
        for name, probe in probes.items():
            selection = select_blocks(
                *index, topk=setup.settings.topk, layout=trace.call.layout, fp8=name == "fp8"
            )
            probe(trace._replace(selection=selection))

    runner.loss(setup.documents[:3], observer=observer, index_loss=True)
    return {
        name: {recall: fmean(row[recall] for row in probe.results(runner.cp)) for recall in RECALLS}
        for name, probe in probes.items()
    }


def pooled(reports: dict[str, Any], part: str, name: str) -> float:
    values, weights = zip(*((each[part][name], each["sequences"]) for each in reports.values()), strict=True)
    return fmean(values, weights)


def print_table(results: dict[str, Any]) -> None:
    """The backbone never trains, so all models have the same dense and window baselines."""
    rows = {name: (results["full"], name) for name in ("dense", "window")}
    rows |= {name: (reports, "sparse") for name, reports in results.items()}
    dense, window = (math.exp(pooled(results["full"], "loss", name)) for name in ("dense", "window"))
    print("| | code | prose | both | gap closed | block recall | score recall |")
    for name, (reports, attention) in rows.items():
        both = math.exp(pooled(reports, "loss", attention))
        cells = [*(f"{math.exp(each['loss'][attention]):.3f}" for each in reports.values()), f"{both:.3f}"]
        cells.append(f"{(window - both) / (window - dense):.0%}")
        prefix = "window_" if attention == "window" else ""
        for recall in ("block_recall", "score_recall"):
            cells.append("" if attention == "dense" else f"{pooled(reports, 'mean', prefix + recall):.3f}")
        print("|", " | ".join([name, *cells]), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the text, the models and the plots")
    parser.add_argument("--output", type=Path, help="a JSON file")
    options = parser.parse_args()
    folder, alone = options.folder, ("--baselines", "[]")
    if not (folder / "text").exists():
        write_texts(folder / "text")

    full, found = warm_up(folder, "full"), search(folder)
    pattern = ("--index_share", found["pattern"])
    shared = warm_up(
        folder, "shared", "--model.path", full, "--model.index_share", found["pattern"], "--seed", 1
    )
    results = {
        "full": measure(folder, "full", full),
        "shared": measure(folder, "shared", shared, *alone),
        "untrained": measure(folder, "untrained", MODEL, *alone),
        "searched": measure(folder, "searched", full, *pattern, *alone),
        "every-fourth": measure(folder, "every-fourth", full, "--index_share", 4, *alone),
    }
    print_table(results)
    fp8 = measure_fp8(folder, full)
    print(fp8)
    if options.output:
        everything = {"results": results, "fp8": fp8, "search": found["steps"]}
        options.output.write_text(json.dumps(everything, indent=1) + "\n")


if __name__ == "__main__":
    main()
