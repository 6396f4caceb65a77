"""The sizes of a model, from its config alone."""

import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch

from msa_dist.engines import model as models
from msa_dist.engines.optimizer import set_trainable
from msa_dist.experts.find import experts_per_token, routed_experts
from msa_dist.kernels.backend import Heads
from msa_dist.memory.budget import Result
from msa_dist.models.anatomy import AttentionLayer
from msa_dist.models.conversion import Conversion
from msa_dist.models.convert.install import install
from msa_dist.models.load.pretrained import weightless_model
from msa_dist.models.quantized import quantizable
from msa_dist.models.run.checkpointing import keepable_results
from msa_dist.nn import MSAConfig, is_indexer_parameter
from msa_dist.parallel.cost import LayerShape
from msa_dist.plan.checks import Family
from msa_dist.plan.recurrence import ScanShape
from msa_dist.recipe import model_config
from msa_dist.recipe.keys import ModelRecipe

BF16, FP32 = 2, 4


class Layer(NamedTuple):
    """A decoder layer's kind, and counts of its weights."""

    role: str  # F, S or D
    window: int | None
    attends: bool
    scan: ScanShape | None  # of its recurrence or convolution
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
    quantizable: int  # of the weights, those that `model.quantize` packs

    def on_a_rank(self, ep: int) -> "Layer":
        weights, largest = self.weights - self.routed + self.routed // ep, self.largest_routed // ep
        return self._replace(weights=weights, largest=max(self.largest, largest))


@dataclass
class ModelShape:
    """The sizes of a whole model, or of one pipeline stage's part."""

    family: Family  # of the first layers alone
    msa: MSAConfig
    hidden: int
    vocab: int
    attention: LayerShape  # of an F layer, and taken for the windowed ones too
    qk_norm: bool
    layers: tuple[Layer, ...]
    outside: int  # weights outside the layers
    trains_tables: bool  # the embedding and the head
    results: tuple[Result, ...]  # that recomputation can keep; a matmul's key is its name
    lent: int  # channels a token of the keys and values that later layers borrow
    per_layer_inputs: int  # channels a token, of all layers
    first_layer: int = 0
    has_head: bool = True

    def __post_init__(self) -> None:
        self.name: str = self.family.config.model_type
        self.closes_with_norm = self.family.anatomy.closes_with_norm
        self.embedding = self.vocab * self.hidden  # weights, and as many in the head
        self.weights = self.outside + sum(layer.weights for layer in self.layers)
        self.indexer_weights = sum(layer.indexer_weights for layer in self.layers)

    @classmethod
    def of(cls, recipe: ModelRecipe, config: Any = None) -> Self:
        """Builds and probes only as many of the layers as it takes to meet every kind."""
        config = config or model_config.load_config(recipe)
        with model_config.blamed_on(f"there is no plan for {config.model_type}"):
            kinds = _first_of_its_kind(config)
            shallow = _shallow(config, max(*kinds, 1) + 1)
            return cls._of_kinds(recipe, config, Family(shallow, model_config.examine(shallow)), kinds)

    @classmethod
    def _of_kinds(cls, recipe: ModelRecipe, config: Any, family: Family, kinds: list[int]) -> Self:
        anatomy, network = family.anatomy, weightless_model(family.config)
        conversion, first = install(network, anatomy), (anatomy.full_layers or anatomy.layers)[0]
        if anatomy.unshardable or len({layer.heads for layer in anatomy.layers}) > 1 or not any(anatomy.mlps):
            raise ValueError(
                "the planner knows models that run under context parallelism, whose attention layers have "
                "equally many heads, and whose MLPs are modules of their own"
            )
        attending = {layer.number: layer for layer in anatomy.layers}
        scans = {
            x.number: ScanShape.of(x, conversion.module(x.name), config.hidden_size)
            for x in anatomy.recurrences
        }
        attention = tuple(replace(attending[x], number=n) for n, x in enumerate(kinds) if x in attending)
        msa = model_config.msa_settings(recipe, config, replace(anatomy, depth=len(kinds), mixers=attention))
        if recipe.lora.rank:
            conversion.backbone.msa = msa
            with torch.device("meta"):
                models.add_lora(network, recipe.lora)
        set_trainable(network, frozen=False, lora=recipe.lora.rank > 0)
        index_heads, index_key_heads, index_dim = msa.index_shape(first.heads, first.kv_heads, first.head_dim)
        indexer = ((index_heads + index_key_heads) * config.hidden_size + 2) * index_dim
        heads = Heads(first.heads, first.kv_heads, index_heads)
        names = {module: name for layer in conversion.layers for name, module in layer.named_modules()}
        results = [x._replace(key=names.get(x.key, "")) for x in keepable_results(conversion, BF16)]
        stack = f"{anatomy.backbone}.{anatomy.stack}"
        whole, lenders = weightless_model(config), [attending[x] for x in set(anatomy.lenders.values())]
        return cls(
            family=family,
            msa=msa,
            hidden=config.hidden_size,
            vocab=config.vocab_size,
            attention=LayerShape(heads, first.head_dim, index_dim, index_key_heads, msa.topk),
            qk_norm=first.normalises_heads,
            layers=tuple(
                _layer(role, attending.get(x), scans.get(x), conversion, x, indexer * (role == "F"))
                for role, x in zip(msa.pattern, kinds, strict=True)
            ),
            outside=whole.num_parameters() - sum(x.numel() for x in whole.get_submodule(stack).parameters()),
            trains_tables=not recipe.lora.rank or recipe.train_special_tokens,
            results=tuple(
                x._replace(layer=n) for n, kind in enumerate(kinds) for x in results if x.layer == kind
            ),
            lent=sum(2 * x.kv_heads * x.head_dim for x in lenders),
            per_layer_inputs=len(kinds) * (getattr(config, "hidden_size_per_layer_input", None) or 0),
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
        return self.outside * self.trains_tables + sum(layer.trained for layer in self.layers)


def _per_layer(config: Any) -> dict[str, Any]:
    values, depth = vars(config).items(), config.num_hidden_layers
    return {key: value for key, value in values if isinstance(value, list) and len(value) == depth}


def _first_of_its_kind(config: Any) -> list[int]:
    """For each layer, the number of the first that has the same modules and entries in the config."""
    lists = (x for x in weightless_model(config).modules() if isinstance(x, torch.nn.ModuleList))
    layers = next((x for x in lists if len(x) == config.num_hidden_layers), None)
    if layers is None:
        raise ValueError("the planner knows models with one list of decoder layers")
    kinds = [(repr(x), [entries[n] for entries in _per_layer(config).values()]) for n, x in enumerate(layers)]
    return [kinds.index(kind) for kind in kinds]


def _shallow(config: Any, depth: int) -> Any:
    shallow = copy.deepcopy(config)
    vars(shallow).update({key: entries[:depth] for key, entries in _per_layer(config).items()})
    shallow.num_hidden_layers = min(depth, config.num_hidden_layers)
    if getattr(config, "num_kv_shared_layers", None):  # which are the last ones
        shallow.num_kv_shared_layers -= config.num_hidden_layers - shallow.num_hidden_layers
    return shallow


def _layer(
    role: str,
    attention: AttentionLayer | None,
    scan: ScanShape | None,
    conversion: Conversion,
    number: int,
    indexer_weights: int,
) -> Layer:
    layer, config, mlps = (
        conversion.layers[number],
        conversion.backbone.config,
        conversion.anatomy.mlps[number],
    )
    own = [weight for name, weight in layer.named_parameters() if not is_indexer_parameter(name)]
    mlp = {x for name, x in layer.named_parameters() if name.partition(".")[0] in (*mlps, "experts")}
    # Experts that transformers does not route, as Llama 4's, all take every token.
    experts = max((len(x) for x in mlp if x.dim() == 3), default=0)
    if routed_experts(layer):
        experts = experts_per_token(config) or experts

    def active(weights: Any) -> int:
        return sum(x.shape[1:].numel() * experts if x.dim() == 3 else x.numel() for x in weights)

    of_experts = {weight for module in routed_experts(layer).values() for weight in module.parameters()}
    spread = [weight.numel() for weight in of_experts]
    others = [weight.numel() for weight in own if weight not in of_experts]
    return Layer(
        role=role,
        window=None if attention is None else attention.window,
        attends=attention is not None,
        scan=scan,
        weights=sum(others + spread) + indexer_weights,
        largest=max(others),
        active=active(own) + indexer_weights,
        mlp_width=active(mlp) // (3 * config.hidden_size),
        experts=experts,
        routed=sum(spread),
        largest_routed=max(spread, default=0),
        trained=sum(x.numel() for x in own if x.requires_grad) + indexer_weights,
        trained_routed=sum(x.numel() for x in of_experts if x.requires_grad),
        indexer_weights=indexer_weights,
        quantizable=sum(x.weight.numel() for x in quantizable(layer).values()),
    )
