"""The sizes that memory and time follow from: the model's, and those of one phase on one rank."""

import importlib.util
from dataclasses import dataclass, replace
from functools import cached_property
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
from msa_dist.memory.budget import Kept, Result, choose
from msa_dist.models.conversion import conversion_of
from msa_dist.models.m3 import M3
from msa_dist.models.run.checkpointing import keepable_results
from msa_dist.nn import MSAConfig, is_indexer_parameter
from msa_dist.parallel.cost import LayerShape, Network, Split, fastest_split
from msa_dist.plan.hardware import CUDNN_HEAD_DIM, Cluster
from msa_dist.recipe import model_config
from msa_dist.recipe.keys import ModelRecipe, Recipe
from msa_dist.recipe.phases import Phase, sequences_at_once
from msa_dist.train.checks import Family
from msa_dist.train.memory import HostUse, host_use, in_flight

BF16, FP32 = 2, 4


class Layer(NamedTuple):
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


@dataclass(frozen=True)
class ModelShape:
    """Of a whole model, or of one pipeline stage."""

    family: Family
    msa: MSAConfig
    hidden: int
    vocab: int
    attention: LayerShape  # of an F layer
    qk_norm: bool
    layers: tuple[Layer, ...]
    outside: int  # weights outside the layers
    lora: bool
    results: tuple[Result, ...]  # that recomputation can keep; a product's key is its name
    first_layer: int = 0
    has_head: bool = True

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
        first = anatomy.layers[0]
        query_heads, kv_heads, head_dim = first.heads, first.kv_heads, first.head_dim
        index_heads, index_key_heads, index_dim = msa.index_shape(query_heads, kv_heads, head_dim)
        heads = Heads(query_heads, kv_heads, index_heads)
        names = {module: name for layer in layers for name, module in layer.named_modules()}
        results = keepable_results(conversion_of(network), BF16)
        return cls(
            family=Family(config, anatomy),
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
            results=tuple(result._replace(key=names.get(result.key, "")) for result in results),
        )

    def stage(self, own: range) -> Self:
        """Its layers are numbered from 0."""
        has_head, here = own.stop == len(self.layers), slice(own.start, own.stop)
        return replace(
            self,
            msa=replace(self.msa, pattern=self.msa.pattern[here]),
            layers=self.layers[here],
            outside=self.vocab * self.hidden * ((own.start == 0) + has_head),
            results=tuple(x._replace(layer=x.layer - own.start) for x in self.results if x.layer in own),
            first_layer=own.start,
            has_head=has_head,
        )

    @property
    def name(self) -> str:
        return self.family.config.model_type

    @property
    def is_m3(self) -> bool:
        return self.name == M3

    @cached_property
    def closes_with_norm(self) -> bool:
        return self.family.anatomy.closes_with_norm

    @cached_property
    def router_loss(self) -> bool:
        return getattr(self.family.config, "output_router_logits", False)

    @cached_property
    def spreadable_experts(self) -> int:
        """Of a layer; 1 if `parallel.ep` cannot spread them."""
        try:
            return self.family.experts
        except ValueError:
            return 1

    @cached_property
    def weights(self) -> int:
        return self.outside + sum(layer.weights for layer in self.layers)

    @cached_property
    def trained(self) -> int:
        return self.outside * (not self.lora) + sum(layer.trained for layer in self.layers)

    @cached_property
    def indexer_weights(self) -> int:
        return sum(layer.indexer_weights for layer in self.layers)

    @property
    def routed(self) -> int:
        return sum(layer.routed for layer in self.layers)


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


@dataclass(frozen=True, eq=False)
class Job:
    """One phase of a recipe on one pipeline stage's ranks. A sequence is one document, which costs most."""

    recipe: Recipe
    phase: Phase
    whole: ModelShape
    cluster: Cluster
    stage: int = 0
    keep_gib: float = 0.0  # what `memory.budget_gib` leaves for the results of a micro-batch

    @cached_property
    def model(self) -> ModelShape:
        """This stage's part."""
        if self.stages == 1:
            return self.whole
        return self.whole.stage(split_layers(self.whole.msa.pattern, self.stages)[self.stage])

    @property
    def stages(self) -> int:
        return self.recipe.parallel.pipeline

    @property
    def ranks(self) -> int:
        """Of this stage."""
        return self.cluster.world_size // self.stages

    @property
    def in_flight(self) -> int:
        """The most micro-batches that wait here for their backward."""
        return in_flight(self.recipe, self.phase, self.stage)

    @property
    def forward_only(self) -> bool:
        """Whether no gradient passes through the backbone. In a pipeline one does even if that is frozen."""
        return self.phase.frozen and self.stages == 1

    @property
    def sequences(self) -> int:
        """In a micro-batch."""
        return sequences_at_once(self.phase)

    @property
    def tokens(self) -> int:
        """Of a micro-batch, over its context-parallel group."""
        return self.sequences * self.phase.seq_len

    @property
    def local_tokens(self) -> float:
        return self.tokens / self.phase.cp

    @property
    def hidden_bytes(self) -> float:
        """Of a micro-batch's hidden states on one rank."""
        return self.local_tokens * self.model.hidden * BF16

    @property
    def trained(self) -> int:
        return self.model.indexer_weights if self.phase.frozen else self.model.trained

    @cached_property
    def own_layers(self) -> list[Layer]:
        """With this rank's experts alone."""
        return [layer.on_a_rank(self.recipe.parallel.ep) for layer in self.model.layers]

    @cached_property
    def own_weights(self) -> int:
        return self.model.outside + sum(layer.weights for layer in self.own_layers)

    @property
    def counts_ahead(self) -> bool:
        """Whether each micro-batch first runs forward for the router loss's counts."""
        return self.model.router_loss and self.phase.micro_batches * self.stages > 1 and not self.phase.frozen

    @property
    def trained_routed(self) -> int:
        return 0 if self.phase.frozen else sum(layer.trained_routed for layer in self.model.layers)

    @property
    def own_trained(self) -> int:
        return self.trained - self.trained_routed + self.trained_routed // self.recipe.parallel.ep

    @cached_property
    def split(self) -> Split:
        strategy, cp = self.recipe.parallel.strategy, self.phase.cp
        if strategy == "auto":
            network = Network(min(cp, self.cluster.network.node_size))
            return fastest_split(self.attention("F"), self.tokens, cp, network)
        return Split(strategy, cp if strategy == "heads" else self.phase.head_degree)

    @property
    def has_ring(self) -> bool:
        return self.split.strategy == "ring" and self.phase.cp > self.split.head_degree

    @cached_property
    def kernels(self) -> str:
        """Those that the trainer would choose with the packages that are installed here."""
        shape, msa, backend = self.model.attention, self.model.msa, self.recipe.model.backend
        objection = cute_objection(
            head_dim=shape.head_dim, index_dim=shape.index_dim,
            block_size=msa.block_size, topk=msa.topk, group=shape.heads.group,
        )  # fmt: skip
        available = backend == "cute" or (
            backend == "auto" and importlib.util.find_spec("cutlass") is not None
        )
        return "cute" if available and not objection and self.cluster.gpu.runs_cute else "triton"

    @cached_property
    def host(self) -> HostUse:
        return host_use(
            self.recipe, self.phase, self.whole.msa, self.model.hidden * BF16, self.model.closes_with_norm
        )

    @cached_property
    def _kept(self) -> list[Kept]:
        chosen = choose(self.model.results, self.local_tokens, self.keep_gib, self.host.attention_gib)
        by_layer = [Kept([], []) for _ in self.model.layers]
        for place, results in enumerate(chosen):
            for result in results:
                if result.is_attention or not self.forward_only:  # which has no use for a product
                    by_layer[result.layer][place].append(result)
        return by_layer

    def kept(self, layer: int) -> Kept:
        return self._kept[layer]

    def keeps_attention(self, layer: int) -> bool:
        return any(result.is_attention for results in self.kept(layer) for result in results)

    def passes(self, layer: int) -> bool:
        """Whether the layer runs once more, to make the next one's input."""
        return (layer + 1) % self.host.input_every > 0 and layer + 1 < len(self.model.layers)

    def is_dense(self, role: str) -> bool:
        return role == "D" or self.phase.dense

    def runs_on_cudnn(self, layer: Layer) -> bool:
        """Nearly all of its attention, as `kernels/triton/passes.py` decides."""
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
