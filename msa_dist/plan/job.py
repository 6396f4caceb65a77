"""One phase of a recipe on one rank: the sizes that its memory and time follow from."""

import functools
import importlib.util
import math
from dataclasses import dataclass, replace

from msa_dist.engines.pipeline_stages import split_layers
from msa_dist.kernels.cute_coverage import cute_objection
from msa_dist.kernels.geometry import pays_for_rectangles
from msa_dist.memory.budget import Placement, choose
from msa_dist.parallel.cost import LayerShape, Network, Split, fastest_split
from msa_dist.plan.hardware import CUDNN_HEAD_DIM, Cluster
from msa_dist.plan.host import host_use, in_flight
from msa_dist.plan.shape import BF16, FP32, Layer, ModelShape
from msa_dist.recipe.keys import Recipe
from msa_dist.recipe.phases import Phase, sequences_at_once


@dataclass(eq=False)
class Job:
    """One phase of a recipe on one pipeline stage's ranks. A sequence is one document, which costs most."""

    recipe: Recipe
    phase: Phase
    whole: ModelShape
    cluster: Cluster
    pipeline_stage: int = 0
    keep_gib: float = 0.0  # what `memory.budget_gib` leaves for the results of a micro-batch

    def __post_init__(self) -> None:
        recipe, phase, whole, ep = self.recipe, self.phase, self.whole, self.recipe.parallel.ep
        self.pipelined = recipe.parallel.pipeline > 1
        own = split_layers(whole.msa.pattern, recipe.parallel.pipeline)[self.pipeline_stage]
        self.model = model = whole.part(own) if self.pipelined else whole
        self.ranks = self.cluster.world_size // recipe.parallel.pipeline  # of this pipeline stage
        self.in_flight = in_flight(recipe, phase, self.pipeline_stage)
        # No gradient passes through the backbone. In later pipeline stages one does, even if frozen.
        self.forward_only = phase.frozen and self.pipeline_stage == 0
        # Each micro-batch first runs forward for the router loss's counts.
        router_loss = getattr(whole.family.config, "output_router_logits", False) and not phase.frozen
        self.counts_ahead = router_loss and (phase.micro_batches > 1 or self.pipelined)

        self.tokens = sequences_at_once(phase) * phase.seq_len  # of a micro-batch
        self.local_tokens = self.tokens / phase.cp
        self.hidden_bytes = self.local_tokens * model.hidden * BF16

        self.trained = model.trained(phase.frozen)
        self.trains_all = self.trained == model.weights
        self.trained_routed = 0 if phase.frozen else sum(layer.trained_routed for layer in model.layers)
        self.optimizer_bytes = FP32 * (3 if recipe.train.optimizer == "adamw" else 1)  # a trained weight
        # With this rank's experts alone.
        self.own_layers = [layer.on_a_rank(ep) for layer in model.layers]
        self.own_weights = model.outside + sum(layer.weights for layer in self.own_layers)

        self.kernels, self.split = self._choose_kernels(), self._choose_split()
        self.has_ring = self.split.strategy == "ring" and phase.cp > self.split.head_degree
        # Ranks that split the heads may have to repeat those of K and V.
        self.kv_heads = math.lcm(model.attention.heads.kv, self.split.head_degree)

        self.host = host_use(recipe, phase, whole.msa, model.hidden * BF16, model.closes_with_norm)
        self.kept = [Placement([], []) for _ in model.layers]
        chosen = choose(model.results, self.local_tokens, self.keep_gib, self.host.attention_gib)
        for place, results in enumerate(chosen):
            for result in results:
                if result.is_attention or not self.forward_only:  # which has no use for a matmul
                    self.kept[result.layer][place].append(result)

    def _choose_split(self) -> Split:
        strategy, cp = self.phase.strategy, self.phase.cp
        if strategy == "auto":
            network = Network(min(cp, self.cluster.network.node_size))
            return fastest_split(self.attention("F"), self.tokens, cp, network)
        return Split(strategy, cp if strategy == "heads" else self.phase.head_degree)

    def _choose_kernels(self) -> str:
        """The backend that the trainer would choose with the packages that are installed here."""
        shape, msa, backend = self.model.attention, self.model.msa, self.recipe.model.backend
        objection = cute_objection(
            head_dim=shape.head_dim, index_dim=shape.index_dim,
            block_size=msa.block_size, topk=msa.topk, group=shape.heads.group,
        )  # fmt: skip
        available = backend == "cute" or (backend == "auto" and importlib.util.find_spec("cutlass"))
        return "cute" if available and not objection and self.cluster.gpu.runs_cute else "triton"

    def keeps_attention(self, layer: int) -> bool:
        return any(result.is_attention for results in self.kept[layer] for result in results)

    def runs_for_next(self, layer: int) -> bool:
        """Whether the layer runs once more, to make the next one's input within a segment."""
        return (layer + 1) % self.host.input_every > 0 and layer + 1 < len(self.model.layers)

    def is_dense(self, role: str) -> bool:
        return role == "D" or self.phase.dense

    def runs_on_cudnn(self, layer: Layer) -> bool:
        """Whether nearly all of its attention does, as `kernels/triton/passes.py` decides."""
        shape = self.model.attention
        return (
            layer.attends
            and layer.role == "D"
            and layer.window is None
            and shape.head_dim <= CUDNN_HEAD_DIM
            and pays_for_rectangles(self.phase.seq_len, shape.heads.query // shape.heads.kv, shape.head_dim)
            and not self.recipe.train.deterministic
        )

    def attention(self, role: str, window: int | None = None) -> LayerShape:
        return _attention(self.model.attention, role, self.phase.dense, window)


@functools.cache
def _attention(shape: LayerShape, role: str, dense: bool, window: int | None) -> LayerShape:
    topk, index_dim = shape.topk * (role == "F" and not dense), shape.index_dim * (role != "D")
    return replace(shape, topk=topk, index_dim=index_dim, window=window)
