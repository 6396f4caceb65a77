"""The options of `msa-dist eval` and `msa-dist search-share`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Literal, TypeVar, get_args

from msa_dist.recipe.keys import DataRecipe
from msa_dist.recipe.parsing import ArgumentParser

Baseline = Literal["dense", "window"]
Task = Literal["passkey", "multikey", "multivalue", "variables"]


@dataclass
class SetupOptions:
    """The model, the text and the ranks. All ranks that torchrun starts share each sequence.

    Args:
        tokenizer: Hub name or folder, or "bytes". Default: the model's.
        dtype: Of the weights; auto is bfloat16 on GPUs and float32 on the CPU.
        topk: Blocks that a query attends to. Default: the model's.
        block_size: Tokens in a block. Default: the model's.
        index_share: A pattern of F, S and D, or n for an indexer in every n-th layer. Default: the model's.
        index_candidates: Choose among this many blocks, which neighbouring queries share. Default: all.
        backend: The kernels to use.
        seq_len: Tokens in a sequence. Default: four times as many as a query sees.
        sequences: The most sequences to measure. Each is a stretch of one document.
        concatenate: Lay the documents end to end instead, and attend across them.
        seed: Of the choice of text, and of the facts hidden in it.
        strategy: How the ranks exchange keys and values.
        head_degree: Above 1, that many ranks split the heads, and the strategy runs across such sets.
        device: auto is a GPU for each rank, or the CPU on a machine without any.
    """

    model: str | None = None
    tokenizer: str | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    topk: int | None = None
    block_size: int | None = None
    index_share: int | str | None = None
    index_candidates: int | None = None
    backend: str = "auto"
    data: DataRecipe = field(default_factory=DataRecipe)
    seq_len: int | None = None
    sequences: int = 8
    concatenate: bool = False
    seed: int = 0
    strategy: Literal["allgather", "ring", "heads", "auto"] = "allgather"
    head_degree: int = 1
    device: Literal["auto", "cpu", "cuda"] = "auto"


@dataclass
class PasskeyOptions:
    """A number hidden in the text, and asked for at its end.

    Args:
        lengths: Tokens in a prompt. Default: half of seq_len, and seq_len.
        depths: Where the number stands, from 0 (the start) to 1 (just before the question).
        trials: Numbers for each length and depth; 0 skips the test.
    """

    lengths: list[int] | None = None
    depths: list[float] = field(default_factory=lambda: [0.1, 0.5, 0.9])
    trials: int = 1


@dataclass
class TaskOptions:
    """Facts hidden at random depths in the text, and a question about them at its end.

    Args:
        names: The tasks to run.
        lengths: Tokens in a prompt. Default: seq_len.
        trials: Prompts for each task and length; 0 skips the tasks.
    """

    names: list[Task] = field(default_factory=lambda: list(get_args(Task)))
    lengths: list[int] | None = None
    trials: int = 0


@dataclass
class ManyOptions:
    """Many questions in one prompt: `needles` hides numbers, and `quotes` repeats passages of the text.

    Args:
        lengths: Tokens in a prompt. Default: seq_len.
        count: Questions in a prompt.
        trials: Prompts of each length; 0 skips the test. Default: 2, or 0 if seq_len is below 4,096.
    """

    lengths: list[int] | None = None
    count: int = 8
    trials: int | None = None


@dataclass
class WeightedTaskOptions(TaskOptions):
    """More retrieval tasks that the pattern must still solve.

    Args:
        weight: Of the mean losses on needles, on quotes and on these, which are added to that on the text.
    """

    weight: float = 0.1


@dataclass
class EvalOptions(SetupOptions):
    """What to measure.

    Args:
        output_dir: Gets eval.json and the plots.
        baselines: What to measure beside sparse attention. Dense is slow at a long context.
        queries: Of each sequence, how many to sample for the recalls; 0 skips the figures for each layer.
        original: The dense model that this one was made from, to measure how far its predictions have moved.
        metrics: A run's folder or its metrics.jsonl, to plot. This works without a model too.
        plots: Draw the PNG files.
    """

    output_dir: str = "runs/eval"
    baselines: list[Baseline] = field(default_factory=lambda: ["dense", "window"])
    queries: int = 256
    passkey: PasskeyOptions = field(default_factory=PasskeyOptions)
    tasks: TaskOptions = field(default_factory=TaskOptions)
    needles: ManyOptions = field(default_factory=ManyOptions)
    quotes: ManyOptions = field(default_factory=ManyOptions)
    original: str | None = None
    metrics: str | None = None
    plots: bool = True


@dataclass
class SearchOptions(SetupOptions):
    """How far to search.

    Args:
        indexers: How many to keep. Default: two for every three sparse layers; fewer lose retrieval.
        lazy: Measure a layer again only when it looks the cheapest: much faster, but not always the same.
        output: A JSON file for the pattern and every step towards it.
    """

    indexers: int | None = None
    lazy: bool = False
    output: str | None = None
    needles: ManyOptions = field(default_factory=ManyOptions)
    quotes: ManyOptions = field(default_factory=ManyOptions)
    tasks: WeightedTaskOptions = field(default_factory=WeightedTaskOptions)


Options = TypeVar("Options", bound=SetupOptions)


def parse_options(kind: type[Options], command: str, description: str, argv: Sequence[str]) -> Options:
    """Reads options spelled as those of `msa-dist train`. A bad key or value exits."""
    parser = ArgumentParser(
        prog=f"msa-dist {command}", usage="%(prog)s MODEL [--key VALUE ...]", description=description
    )
    parser.add_argument(
        "model",
        nargs="?",
        help="an export, or a hub name or folder; a dense model is converted, with indexers not yet trained",
    )
    parser.add_class_arguments(kind, skip={"model", "data"})
    # How sequences are cut and ordered is for `concatenate` and `seed` to say.
    parser.add_class_arguments(DataRecipe, "data", skip={"packing", "quotes", "shuffle", "sources"})
    parser.set_defaults({"data.path": "python:torch.nn"})  # which no shipped recipe trains on
    parsed = parser.instantiate(parser.parse_args(list(argv)))
    return kind(**{field.name: parsed[field.name] for field in fields(kind)})
