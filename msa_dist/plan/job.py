"""The sizes that memory and time follow from: the model's, and those of one phase on one rank."""

import importlib.util
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch

from msa_dist.engines import model as models
from msa_dist.engines.optimizer import set_trainable
from msa_dist.engines.pipeline_stages import split_layers
from msa_dist.errors import UserError
from msa_dist.experts.find import routed_experts
from msa_dist.kernels.backend import Heads
from msa_dist.kernels.cute_coverage import cute_objection
from msa_dist.kernels.geometry import pays_for_rectangles
from msa_dist.memory.budget import Placement, Result, choose
from msa_dist.models.conversion import conversion_of
from msa_dist.models.run.checkpointing import keepable_results
from msa_dist.nn import MSAConfig, is_indexer_parameter
from msa_dist.parallel.cost import LayerShape, Network, Split, fastest_split
from msa_dist.plan.checks import Family
from msa_dist.plan.hardware import CUDNN_HEAD_DIM, Cluster
from msa_dist.plan.host import host_use, in_flight
from msa_dist.recipe import model_config
from msa_dist.recipe.keys import ModelRecipe, Recipe
from msa_dist.recipe.phases import Phase, sequences_at_once

BF16, FP32 = 2, 4


class Layer(NamedTuple):
    """A decoder layer's kind, and counts of its weights."""

    role: str  # F, S or D
    window: int | None
    weights: int
    largest: int  # of its tensors
    active: int  # weights that a token is multiplied by
    mlp_width: int  # of all the MLPs and experts that a token passes
    experts: int  # that a token passes
    routed: int  # of the weights, those of the routed experts
    largest_routed: int  # tensor; `largest` is of the others
    trained: int
    trained_routed: int
    indexer_weights: int

    def on_a_rank(self, ep: int) -> "Layer":
        weights, largest = self.weights - self.routed + self.routed // ep, self.largest_routed // ep
        return self._replace(weights=weights, largest=max(self.largest, largest))


@dataclass
class ModelShape:
    """The sizes of a whole model, or of one pipeline stage's part."""

    family: Family
    msa: MSAConfig
    hidden: int
    vocab: int
    attention: LayerShape  # of an F layer
    qk_norm: bool
    layers: tuple[Layer, ...]
    outside: int  # weights outside the layers
    lora: bool
    spreadable_experts: int  # of a layer; 1 if `parallel.ep` cannot spread them
    results: tuple[Result, ...]  # that recomputation can keep; a matmul's key is its name
    first_layer: int = 0
    has_head: bool = True

    def __post_init__(self) -> None:
        self.name: str = self.family.config.model_type
        self.closes_with_norm = self.family.anatomy.closes_with_norm
        self.embedding = self.vocab * self.hidden  # weights, and as many in the head
        self.weights = self.outside + sum(layer.weights for layer in self.layers)
        self.indexer_weights = sum(layer.indexer_weights for layer in self.layers)

    @classmethod
    def of(cls, recipe: ModelRecipe) -> Self:
        """Builds the trainer's model on the meta device, from its config alone."""
        config = model_config.load_config(recipe)
        anatomy = model_config.examine(config)
        msa = model_config.msa_settings(recipe, config, anatomy)
        with torch.device("meta"):
            network = models.build_model(replace(recipe, path=None), config, torch.bfloat16)
            if recipe.lora.rank:
                models.add_lora(network, recipe.lora)
        set_trainable(network, frozen=False, lora=recipe.lora.rank > 0)
        layers = conversion_of(network).layers
        alike = len(anatomy.layers) == anatomy.depth and len({layer.heads for layer in anatomy.layers}) == 1
        if anatomy.unshardable or not alike or not all(hasattr(layer, "mlp") for layer in layers):
            raise UserError(
                f"there is no plan for {config.model_type}: the planner knows models that run under context "
                "parallelism, and whose layers are all attention of one size and an MLP"
            )
        family, first = Family(config, anatomy), anatomy.layers[0]
        try:
            spreadable_experts = family.experts
        except ValueError:
            spreadable_experts = 1
        query_heads, kv_heads, head_dim = first.heads, first.kv_heads, first.head_dim
        index_heads, index_key_heads, index_dim = msa.index_shape(query_heads, kv_heads, head_dim)
        heads = Heads(query_heads, kv_heads, index_heads)
        names = {module: name for layer in layers for name, module in layer.named_modules()}
        results = keepable_results(conversion_of(network), BF16)
        return cls(
            family=family,
            msa=msa,
            hidden=config.hidden_size,
            vocab=config.vocab_size,
            attention=LayerShape(heads, head_dim, index_dim, index_key_heads, msa.topk),
            qk_norm=first.normalises_heads,
            layers=tuple(
                _layer(msa.pattern[x.number], x.window, layers[x.number], config) for x in anatomy.layers
            ),
            outside=network.num_parameters() - sum(weight.numel() for weight in layers.parameters()),
            lora=recipe.lora.rank > 0,
            spreadable_experts=spreadable_experts,
            results=tuple(result._replace(key=names.get(result.key, "")) for result in results),
        )

    def part(self, own: range) -> Self:
        """A pipeline stage with these layers, which it numbers from 0."""
        has_head, here = own.stop == len(self.layers), slice(own.start, own.stop)
        return replace(
            self,
            msa=replace(self.msa, pattern=self.msa.pattern[here]),
            layers=self.layers[here],
            outside=self.embedding * ((own.start == 0) + has_head),
            results=tuple(x._replace(layer=x.layer - own.start) for x in self.results if x.layer in own),
            first_layer=own.start,
            has_head=has_head,
        )

    def trained(self, frozen: bool) -> int:
        if frozen:
            return self.indexer_weights
        return self.outside * (not self.lora) + sum(layer.trained for layer in self.layers)


def _layer(role: str, window: int | None, layer: Any, config: Any) -> Layer:
    routed = any(weight.dim() == 3 for weight in layer.mlp.parameters())
    experts = config.num_experts_per_tok if routed else 0

    def active(module: Any) -> int:
        return sum(x[0].numel() * experts if x.dim() == 3 else x.numel() for x in module.parameters())

    of_experts = {weight for module in routed_experts(layer).values() for weight in module.parameters()}
    spread = [weight.numel() for weight in of_experts]
    others = [weight.numel() for weight in layer.parameters() if weight not in of_experts]
    return Layer(
        role=role,
        window=window,
        weights=sum(others + spread),
        largest=max(others),
        active=active(layer),
        mlp_width=active(layer.mlp) // (3 * config.hidden_size),
        experts=experts,
        routed=sum(spread),
        largest_routed=max(spread, default=0),
        trained=sum(x.numel() for x in layer.parameters() if x.requires_grad),
        trained_routed=sum(x.numel() for x in of_experts if x.requires_grad),
        indexer_weights=sum(
            x.numel() for name, x in layer.named_parameters(prefix="layer") if is_indexer_parameter(name)
        ),
    )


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
        # No gradient passes through the backbone. In a pipeline one does even if that is frozen.
        self.forward_only = phase.frozen and not self.pipelined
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
        strategy, cp = self.recipe.parallel.strategy, self.phase.cp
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
            layer.role == "D"
            and layer.window is None
            and shape.head_dim <= CUDNN_HEAD_DIM
            and pays_for_rectangles(self.phase.seq_len, shape.heads.query // shape.heads.kv, shape.head_dim)
            and not self.recipe.train.deterministic
        )

    def attention(self, role: str, window: int | None = None) -> LayerShape:
        shape = self.model.attention
        selects = role == "F" and not self.phase.dense
        return replace(
            shape, topk=shape.topk * selects, index_dim=shape.index_dim * (role != "D"), window=window
        )
