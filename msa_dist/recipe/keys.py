"""What a training run is made of. Every field is a YAML key and a dotted command-line option.

The values that stand here for the `OPEN_KEYS` are only placeholders: `plan/defaults.py` and `plan/search.py`
choose those that a recipe leaves out.
"""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from msa_dist.recipe.paths import expanded

# The rest is for CUDA's context, NCCL's buffers, the allocator's gaps and the error of a prediction.
USABLE_MEMORY = 0.85
MOST_FACTS, MOST_QUOTES = 0.5, 0.25  # of a document's tokens
MOST_SEED = 2**32 - 1
_MOST_STEPS = 10**8 - 1  # the digits in a checkpoint's name
_MOST_TOKENS = 2**31 - 1
_MOST_SEQUENCES = 2**20
PYTHON_SOURCE, STANDARD_LIBRARY = "python:", "python:stdlib"  # corpora that need no download

# These decide what is learned, so a run keeps them to its end.
TRAINING_KEYS = (
    *("model.revision", "model.rope", "model.lora.targets", "model.train_special_tokens"),
    *("model.index_dim", "model.local_blocks"),
    *("data.path", "data.facts", "data.quotes", "eval.every", "eval.fraction"),
    *("train.lr", "train.qk_lr", "train.indexer_lr"),
    *("train.batch_size", "train.schedule", "train.ramp_steps"),
    *("warmup.steps", "warmup.freeze_backbone", "warmup.seq_len", "warmup.batch_size"),
)
# These fit the run to its devices, and are chosen anew for others.
DEVICE_KEYS = (
    *("model.fuse", "train.micro_batch_size", "warmup.cp", "parallel.cp", "parallel.strategy"),
    *("parallel.head_degree", "parallel.zero_stage", "parallel.offload_optimizer", "parallel.ep"),
    *("memory.recompute", "memory.mlp_tiles", "memory.offload_activations", "memory.budget_gib"),
    "memory.host_gib",
)
OPEN_KEYS = (*TRAINING_KEYS, *DEVICE_KEYS, "train.steps")


def _number(default: float | None, *, least: float, most: float = math.inf) -> Any:
    """A field whose value a run checks to be finite and in this range."""
    return field(default=default, metadata={"range": (least, most)})


@dataclass
class _WithPaths:
    """A section in whose paths `~` is the home folder."""

    def __post_init__(self) -> None:
        for key in vars(self).keys() & {"path", "eval_path", "tokenizer", "cache_dir", "deepspeed"}:
            setattr(self, key, expanded(getattr(self, key)))


@dataclass
class LoraRecipe:
    """LoRA adapters, which train together with the indexers while the rest stays frozen.

    Args:
        rank: Rank of the adapters; 0 trains the whole model.
        alpha: An adapter's output is scaled by alpha / rank.
        targets: Names of the linear layers that get an adapter, and "experts" for every routed expert.
            Default: attention's four projections, and those of recurrent and convolutional layers.
    """

    rank: int = _number(0, least=0, most=2**16)
    alpha: float = 16.0
    targets: list[str] = field(default_factory=lambda: ["q_proj", "k_proj", "v_proj", "o_proj"])


@dataclass
class ModelRecipe(_WithPaths):
    """The model and its sparse attention. A converted model brings its own defaults for the sparsity.

    Args:
        path: Hub name or folder of a pretrained model, or a config.json to train from scratch.
        revision: Branch, tag or commit of a hub model. Default: main. The run keeps the commit.
        config: Changes to the transformers config at path, or a whole config if it has a model_type.
        tokenizer: Hub name or folder, or "bytes". Default: the pretrained model's, or bytes from scratch.
        dtype: The weights' type; auto is bfloat16 on GPUs and float32 on the CPU.
        rope: RoPE scaling, merged into the config's rope_parameters; {} scales nothing. Default: as much as
            a pretrained model needs to reach the sequences' length.
        topk: Blocks that a query attends to. Default: 16.
        block_size: Tokens in a block. Default: 128.
        local_blocks: How many of the topk are always the most recent blocks. Default: 1, or a
            quarter in a far extension.
        index_heads: Index heads; each makes its own selection. Default: one for each KV head.
        index_key_heads: Index key heads. Default: one for each KV head.
        index_dim: Size of an index head. Default: that of an attention head, or half in a far extension.
        index_share: A pattern of F, S and D repeated over the layers, or the number of layers per indexer.
            Default: F.
        index_loss_weight: Weight of the index loss. Default: 1.
        index_fp8: Score the blocks in FP8. Default: on a GPU that has FP8, except in decoding.
        backend: The kernels to use.
        fuse: Fuse gates, experts and adapters, as `fuse_layers` does. Default: on a GPU.
        index_candidates: Choose among this many blocks, which neighbouring queries share. Default: all.
        fp8: Run the decoder's matmuls in FP8, with one scale per tensor or per row. Default: off.
        train_special_tokens: With LoRA, also train the embeddings of the tokenizer's added tokens. Default:
            if the conversations use one that the model has never learned.
        quantize: With LoRA, hold the decoder's frozen linear layers in 4 bits (QLoRA). Default: off.
    """

    path: str | None = None
    config: dict[str, Any] | None = None
    tokenizer: str | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    rope: dict[str, Any] | None = None
    topk: int | None = None
    block_size: int | None = None
    index_heads: int | None = None
    index_key_heads: int | None = None
    index_dim: int | None = None
    index_share: int | str | list[str] | None = None
    index_loss_weight: float | None = _number(None, least=0)
    index_fp8: bool | None = None
    backend: str = "auto"
    lora: LoraRecipe = field(default_factory=LoraRecipe)
    fuse: bool = False
    fp8: Literal["tensorwise", "rowwise"] | None = None
    index_candidates: int | None = None
    revision: str | None = None
    train_special_tokens: bool = False
    quantize: Literal["nf4"] | None = None
    local_blocks: int | None = None


@dataclass
class ReadingRecipe(_WithPaths):
    """Changes to how `data` is read. A key left null keeps the value that it has there.

    A `join_by` of "" joins nothing.
    """

    path: str | list[str] | None = None
    include: list[str] | None = None
    text_key: str | None = None
    join_by: str | None = None
    min_tokens: int | None = _number(None, least=1)
    max_tokens: int | None = _number(None, least=1)


@dataclass
class SourceRecipe(ReadingRecipe):
    """One corpus of a mixture.

    Args:
        weight: Its share of the tokens, relative to the other sources' weights.
        name: Its name in the metrics. Default: that of its file or folder.
        eval_path: Its held-out files. Default: a share of its documents.
    """

    weight: float = 1.0
    name: str | None = None
    eval_path: str | list[str] | None = None


@dataclass
class DataRecipe(_WithPaths):
    """The text, and how its records become documents and sequences.

    Args:
        path: Files, folders, globs or hub datasets. python:NAME is an installed package's source, and
            python:stdlib is Python's own.
        include: Which files of a folder to read, compressed or not.
        text_key: The field that holds a record's text or its messages, unless the record has input_ids.
        join_by: Records with the same value in this field form one document. Text files have "folder".
        min_tokens: Shorter documents are dropped.
        max_tokens: Longer documents are dropped.
        packing: split fills every sequence and cuts the document at its end; whole ends a sequence early
            instead; concatenate is split, with attention across the documents of a sequence. No mode splits
            a record with masked labels, such as a chat, that fits in one sequence.
        shuffle: Draw a new order of documents for each pass over the data.
        cache_dir: Where the tokens are kept. Default: the cache of the datasets library.
        workers: Processes that tokenize, a file at a time each.
        sources: A mixture, in place of path: a list of corpora, each with a path and a weight.
        facts: Share of each document that is replaced by invented facts and later questions about them.
            Default: 0.1 in a run that extends a model's context, up to 13,000 tokens a sequence; else 0.
        quotes: Share of each document that is replaced by repeats of its own earlier passages. Default: 0.1
            in a run that extends a model's context; else 0.
    """

    path: str | list[str] | None = None
    include: list[str] = field(
        default_factory=lambda: ["*.txt", "*.jsonl", "*.jsonl.gz", "*.json.gz", "*.parquet"]
    )
    text_key: str = "text"
    join_by: str | None = None
    min_tokens: int = _number(1, least=1)
    max_tokens: int | None = _number(None, least=1)
    packing: Literal["split", "whole", "concatenate"] = "split"
    shuffle: bool = True
    cache_dir: str | None = None
    workers: int = _number(1, least=1, most=1024)
    sources: list[SourceRecipe] = field(default_factory=list)
    facts: float = _number(0.0, least=0, most=MOST_FACTS)
    quotes: float = _number(0.0, least=0, most=MOST_QUOTES)


@dataclass
class TrainRecipe:
    """The optimizer, and the batches of the sparse phase.

    Args:
        steps: Optimizer steps in all, those of the warm-up included. Default: 1000, or what the stages or
            the epochs take.
        epochs: Passes over the data, in place of steps. A frozen warm-up then uses up no data.
        seq_len: Tokens in a sequence.
        reach: Skip positions, so that shorter sequences hold distances of up to this many tokens.
        batch_size: Sequences in a step, over all ranks. Default: 8, or fewer for long sequences and few
            trained weights.
        micro_batch_size: Sequences that one context-parallel group takes at once. Default: 1, or as many as
            keep a GPU busy.
        optimizer: AdamW, or SGD without momentum.
        lr: Peak learning rate. Default: by the model's width, for all weights, LoRA or from scratch.
        qk_lr: Peak learning rate of every layer's q_proj and k_proj. Default: lr, or more in a far extension.
        indexer_lr: Peak learning rate of the indexers. Default: by the size of their weights.
        schedule: How the learning rates fall towards the last step. Default: cosine.
        ramp_steps: Steps over which the learning rates first rise to their peak. Default: a sixteenth of
            the steps, up to 20, or from scratch up to 2000.
        final_lr_ratio: Share of the peak at which a falling schedule ends.
        betas: AdamW's betas.
        weight_decay: Weight decay of the matrices; norms and biases get none.
        clip: Largest gradient norm of the backbone, and apart from it of the indexers; 0 turns it off.
        deterministic: Use deterministic algorithms, so that every run gives the same bits.
        routing_bias_rate: After each step, move each expert's routing bias this far towards an even load.
        distill: Weight, from 0 to 1, of the divergence from the dense original. The labels get the rest.
    """

    steps: int = _number(1000, least=1, most=_MOST_STEPS)
    epochs: float | None = _number(None, least=1e-6)
    seq_len: int = _number(8192, least=2, most=_MOST_TOKENS)
    reach: int | None = _number(None, least=2, most=_MOST_TOKENS)
    batch_size: int = _number(8, least=1, most=_MOST_SEQUENCES)
    micro_batch_size: int = _number(1, least=1, most=_MOST_SEQUENCES)
    optimizer: Literal["adamw", "sgd"] = "adamw"
    lr: float = _number(1e-4, least=0)
    qk_lr: float | None = _number(None, least=0)
    indexer_lr: float | None = _number(None, least=0)
    schedule: Literal["constant", "cosine", "linear"] = "constant"
    ramp_steps: int = _number(0, least=0)
    final_lr_ratio: float = _number(0.1, least=0)
    betas: tuple[float, float] = (0.9, 0.95)
    weight_decay: float = _number(0.0, least=0)
    clip: float = _number(1.0, least=0)
    deterministic: bool = False
    routing_bias_rate: float = _number(0.0, least=0)
    distill: float = _number(0.0, least=0, most=1)

    @property
    def span(self) -> int:
        """The positions that a sequence can cover."""
        return max(self.seq_len, self.reach or 0)


@dataclass
class WarmupRecipe:
    """The first steps, in which attention is dense and the indexers learn to imitate it.

    Args:
        steps: Steps of warm-up. Default: a tenth of all steps, up to 100; none for trained indexers.
        freeze_backbone: Train the indexers alone. Default: for a pretrained model.
        seq_len: Default: four times the tokens that a sparse query sees, up to the first sparse length.
        batch_size: Default: as many tokens as a sparse step has, up to 524,288.
        cp: Default: parallel.cp if that is given, else planned.
        indexer_lr: Default: train.indexer_lr.
    """

    steps: int = _number(100, least=0)
    freeze_backbone: bool = False
    seq_len: int | None = _number(None, least=2, most=_MOST_TOKENS)
    batch_size: int | None = _number(None, least=1, most=_MOST_SEQUENCES)
    cp: int | None = _number(None, least=1)
    indexer_lr: float | None = _number(None, least=0)


@dataclass
class StageDataRecipe(ReadingRecipe):
    """A curriculum stage's changes to `data`. Its path or sources replace both of those in `data`."""

    sources: list[SourceRecipe] = field(default_factory=list)


@dataclass
class StageRecipe:
    """A curriculum stage: some sparse steps. A key left null is that of `train`, or of `parallel` for cp.

    Args:
        steps: Optimizer steps in this stage.
        rope: As model.rope, merged into the previous stage's RoPE.
        lr: Peak learning rate, also in place of train.qk_lr. It, indexer_lr, schedule or ramp_steps gives
            the stage its own schedule.
        indexers: Before this stage, search for so many indexers to keep. The other layers share them.
    """

    steps: int = field(metadata={"range": (1, _MOST_STEPS)})
    seq_len: int | None = _number(None, least=2, most=_MOST_TOKENS)
    reach: int | None = _number(None, least=2, most=_MOST_TOKENS)
    batch_size: int | None = _number(None, least=1, most=_MOST_SEQUENCES)
    micro_batch_size: int | None = _number(None, least=1, most=_MOST_SEQUENCES)
    cp: int | None = _number(None, least=1)
    data: StageDataRecipe | None = None
    rope: dict[str, Any] | None = None
    lr: float | None = _number(None, least=0)
    indexer_lr: float | None = _number(None, least=0)
    schedule: Literal["constant", "cosine", "linear"] | None = None
    ramp_steps: int | None = _number(None, least=0)
    indexers: int | None = _number(None, least=1)


@dataclass
class ParallelRecipe(_WithPaths):
    """How the work is spread. The ranks are pipeline stages × data-parallel groups × cp.

    Args:
        cp: Ranks that share a sequence. Default: planned for each phase.
        strategy: How those ranks exchange keys and values. Default: planned for each phase.
        head_degree: Above 1, that many ranks split the heads, and the strategy runs across such sets.
            Default: planned with the strategy, or 1 if that is given.
        order: How a sequence's blocks are dealt to the ranks.
        zero_stage: DeepSpeed's ZeRO stage. Default: planned.
        offload_optimizer: Keep the optimizer's state in host memory. Default: if nothing else fits.
        pipeline: Pipeline stages.
        deepspeed: Your own DeepSpeed config, as a JSON file or in place, merged over the trainer's.
        device: auto is a GPU for each rank, or the CPU on a machine without any.
        timeout_s: How long a rank waits for the others before the job fails.
        ep: Ranks that share a layer's routed experts, whatever cp is. Default: planned.
    """

    cp: int | None = _number(None, least=1)
    strategy: Literal["allgather", "ring", "heads", "auto"] = "allgather"
    head_degree: int = _number(1, least=1)
    order: Literal["balanced", "contiguous", "zigzag"] = "balanced"
    zero_stage: Literal[0, 1, 2, 3] = 1
    offload_optimizer: bool = False
    pipeline: int = _number(1, least=1)
    deepspeed: str | dict[str, Any] | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    timeout_s: int = _number(1800, least=1, most=10**8)
    ep: int = _number(1, least=1)


@dataclass
class MemoryRecipe:
    """Time traded for memory. The loss is always computed in chunks.

    Args:
        recompute: Keep only each layer's input and selection, and run the layer again in the backward pass.
            Default: planned for each phase.
        mlp_tiles: Run each MLP on one of this many parts of the tokens at a time. Default: planned.
        offload_activations: Keep the inputs of recomputed layers in host memory. Default: planned.
        budget_gib: Keep activations instead of recomputing them, up to this peak; auto is 85% of the GPU,
            and 0 keeps none. Default: auto on a GPU.
        host_gib: Host memory for each rank's activations. Default: 70 to 80% of its share of the node's.
    """

    recompute: bool = False
    mlp_tiles: int = _number(1, least=1, most=2**16)
    offload_activations: bool = False
    budget_gib: Literal["auto"] | float | None = _number(None, least=0)
    host_gib: float | None = _number(None, least=0)


@dataclass
class CheckpointRecipe:
    """Checkpoints go to output_dir/checkpoints, and the same command resumes from the newest.

    Args:
        every: Save after every so many steps, and after the last; 0 saves only if the run is stopped.
        keep: How many of the newest checkpoints to keep.
        background: Write while training goes on, from a copy in host memory.
    """

    every: int = _number(500, least=0)
    keep: int = _number(2, least=1)
    background: bool = True


@dataclass
class EvalRecipe(_WithPaths):
    """The loss on held-out documents, each layer's recall, and a retrieval probe.

    Args:
        every: Measure after every so many steps, and after the last; 0 holds nothing out. Default: a fifth
            of the steps, from 50 to 500.
        path: Held-out files or folders, read as data.path is. Default: a share of the training documents.
        fraction: Share of the training documents to hold out when there is no eval.path. Default: 0.01, or
            0 if that would take over a tenth of a source.
        sequences: The most sequences to measure.
    """

    every: int = _number(0, least=0)
    path: str | list[str] | None = None
    fraction: float = 0.01
    sequences: int = _number(8, least=1)


@dataclass
class LogRecipe:
    """Where the metrics go besides output_dir/metrics.jsonl.

    Args:
        tensorboard: Write to output_dir/tensorboard.
        wandb: The Weights & Biases project to write to.
        peak_tflops: One device's peak, for the model FLOP utilisation. Known for A100, H100, H200 and B200.
        profile: Steps of which to write a profiler's trace to output_dir/profile.
    """

    tensorboard: bool = False
    wandb: str | None = None
    peak_tflops: float | None = _number(None, least=1e-6)
    profile: list[int] = field(default_factory=list)


@dataclass
class Choices:
    """What was worked out for a recipe. It is no section of keys, but checkpoints store it.

    Attributes:
        left_out: The `OPEN_KEYS` that the user did not give.
        reasons: For the values that were chosen, by key or by the name of a phase.
        phases: The device keys of single phases, by the phase's name and the key's last word.
        planned_for: The devices and batches for which the device keys were chosen.
        hub_names: Of the keys that now hold a folder in the hub's cache.
        earlier_ends: For each schedule, pairs of a step and the last step that it aimed at until then.
        held_rates: For a stage that was added after one with its own schedule, the rates at which that ended.
    """

    left_out: list[str] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)
    phases: dict[str, dict[str, Any]] = field(default_factory=dict)
    planned_for: str = ""
    hub_names: dict[str, str] = field(default_factory=dict)
    earlier_ends: dict[str, list[list[int]]] = field(default_factory=dict)
    held_rates: dict[str, dict[str, float]] = field(default_factory=dict)


@dataclass
class Recipe:
    """A training run.

    Args:
        output_dir: Folder for the metrics, the checkpoints and a copy of the recipe.
        seed: Seed of the initial weights, the order of the data and dropout.
        stages: A curriculum after the warm-up: a list of stages, each with its steps and what it changes.
    """

    output_dir: str = "runs/default"
    seed: int = _number(0, least=0, most=MOST_SEED)
    model: ModelRecipe = field(default_factory=ModelRecipe)
    data: DataRecipe = field(default_factory=DataRecipe)
    train: TrainRecipe = field(default_factory=TrainRecipe)
    warmup: WarmupRecipe = field(default_factory=WarmupRecipe)
    parallel: ParallelRecipe = field(default_factory=ParallelRecipe)
    memory: MemoryRecipe = field(default_factory=MemoryRecipe)
    checkpoint: CheckpointRecipe = field(default_factory=CheckpointRecipe)
    eval: EvalRecipe = field(default_factory=EvalRecipe)
    log: LogRecipe = field(default_factory=LogRecipe)
    stages: list[StageRecipe] = field(default_factory=list)
    chosen: Choices = field(default_factory=Choices, compare=False, repr=False)
    files: list[str] = field(default_factory=list, compare=False, repr=False)  # that it was read from

    def __post_init__(self) -> None:
        self.output_dir = expanded(self.output_dir)
        if self.stages and self.train.steps == TrainRecipe.steps:
            self.train = replace(self.train, steps=self.staged_steps)

    @property
    def staged_steps(self) -> int:
        return self.warmup.steps + sum(stage.steps for stage in self.stages)

    def __getitem__(self, key: str) -> Any:
        """The value of a dotted key, in which a stage has its number from 0."""
        value: Any = self
        for name in key.split("."):
            value = value[int(name)] if name.isdigit() else getattr(value, name)
        return value

    def __setitem__(self, key: str, value: Any) -> None:
        section, _, name = key.rpartition(".")
        setattr(self[section], name, value)

    def is_open(self, key: str) -> bool:
        """Whether the key was left out, and has no value yet."""
        return key in self.chosen.left_out and key not in self.chosen.reasons

    def choose(self, key: str, value: Any, reason: str) -> None:
        """Sets the key if it is open."""
        if self.is_open(key):
            self[key], self.chosen.reasons[key] = value, reason

    def stored(self) -> dict[str, Any]:
        """As a checkpoint holds it."""
        stored = asdict(self)
        del stored["files"]
        stored["model"] |= stored["chosen"].pop("hub_names")
        return stored
