"""Decides whether and how a model converts, by running a replica of it. No family is named here."""

import contextlib
import inspect
from collections import Counter, UserDict
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedModel

from msa_dist.models import mixers
from msa_dist.models.anatomy import MLP_NAMES, Anatomy, AttentionLayer, Mixer, Place, argument_at
from msa_dist.models.probe import modules, order
from msa_dist.models.probe.projections import Heads, Projections, Untraceable
from msa_dist.models.probe.recurrent import find_forward, is_recurrent
from msa_dist.models.probe.replica import TOKENS, agree, running_replica
from msa_dist.models.probe.replica_attention import IMPLEMENTATION, Request, attending
from msa_dist.models.recurrent import OwnRecurrence, PassingLayer, Recurrence
from msa_dist.models.rotary import ExactRotary, is_rotary, rope_types
from msa_dist.models.run.attention import MaskRequest, check_keywords, eager_attention
from msa_dist.models.run.forward_pass import KEYWORD
from msa_dist.models.settings import check_architecture

_SOME = [1, 2, 5, 8, 9, 11]  # of the replica's tokens
_BY_ORDER = "it takes its tokens' positions from their order, and not from position_ids"


def _copied(arguments: Mapping[Place, Any]) -> dict[Place, Any]:
    """Each call gets its own store of the keys that layers lend, since it may write there."""
    return {place: x.copy() if isinstance(x, UserDict) else x for place, x in arguments.items()}


def _split(arguments: Mapping[Place, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    arguments = _copied(arguments)
    args = tuple(x for place, x in arguments.items() if isinstance(place, int))
    return args, {place: x for place, x in arguments.items() if isinstance(place, str)}


class Probe:
    """Raises a ValueError that names the feature if MSA would compute something else than the model does.

    Make and use it inside `replica.isolated`.

    Attributes:
        projections, input_norms: By layer number, what a new indexer is made from.
    """

    def __init__(self, model: Any) -> None:
        check_architecture(model.config)
        self.replica, expected = running_replica(model)
        self._name, self._training = type(model).__name__, model.training
        self._config = self.replica.model.config.get_text_config()
        self._paths = {module: path for path, module in self.replica.model.named_modules()}
        self._arguments: dict[nn.Module, dict[Place, Any]] = {}
        self._outputs: dict[nn.Module, Any] = {}
        self.projections: dict[int, Projections] = {}
        self.input_norms: dict[int, str | None] = {}

        towers = tuple(
            path for x, path in self._paths.items() if modules.encodes_frames_apart(self.replica, x)
        )
        self.replica.use_attention(IMPLEMENTATION)
        requests = self._watch()
        self._find_stack(requests)
        layers = self._sort(requests)
        self._converted = {self.backbone.get_submodule(layer.name) for layer in layers}
        native = [request for request in requests if request.module not in self._converted]
        for module in filter(is_rotary, self.backbone.modules()):
            module.forward = partial(ExactRotary(module), module, module.forward)
        self._compare(expected)
        others, position_limit, absolute = self._find_mixing(native)
        position_limit = position_limit or (_BY_ORDER if self._goes_by_order(requests) else None)
        mlps = [self._mlps(layer, [x.name for x in (*layers, *others)]) for layer in self._stack]
        with attending(Request.token_by_token):
            has_head = "logits" in self._outputs[self.replica.model]
            if has_head and self.replica.model.get_output_embeddings() is None:
                raise ValueError(f"{self._name} has no language-model head: convert a causal language model")
            self.anatomy = Anatomy(
                backbone=self._paths[self.backbone],
                nested=self._paths[self.backbone] not in ("", "model", model.base_model_prefix),
                towers=towers,
                keywords=frozenset(
                    name
                    for module in self._paths
                    if isinstance(module, PreTrainedModel)
                    for name in inspect.signature(module.forward).parameters
                ),
                stack=self._inside(self._stack),
                depth=len(self._stack),
                mixers=(*layers, *others),
                plain_norms=tuple(modules.plain_norms(self.replica, self.backbone)),
                closing_modules=tuple(map(self._closing_module, self._stack)),
                mlps=tuple(map(tuple, mlps)),
                tuple_mlps=tuple(
                    number
                    for number, of_layer in enumerate(mlps)
                    if any(isinstance(self._outputs[x], tuple) for x in of_layer.values())
                ),
                position_limit=position_limit,
                absolute_positions=absolute,
                has_head=has_head,
                head=modules.trace_head(self.replica) if has_head else None,
                plain_loss=has_head and modules.has_plain_loss(self.replica),
                loss_type=getattr(model, "loss_type", None),
            )

    def _inside(self, module: nn.Module) -> str:
        return self._paths[module].removeprefix(self._paths[self.backbone]).lstrip(".")

    def _mlps(self, layer: nn.Module, mixing: Collection[str]) -> dict[str, nn.Module]:
        children = {name: x for name, x in layer.named_children() if name in MLP_NAMES and x in self._outputs}
        return {name: x for name, x in children.items() if self._inside(x) not in mixing}

    def _closing_module(self, layer: nn.Module) -> str:
        names = {module: name for name, module in layer.named_modules() if name and module._parameters}
        return next((names[module] for module in reversed(self._outputs) if module in names), "")

    def _ancestors(self, module: nn.Module) -> list[nn.Module]:
        """The nearest first."""
        parts = self._paths[module].split(".")
        return [
            self.replica.model.get_submodule(".".join(parts[:end])) for end in reversed(range(len(parts)))
        ]

    def _watch(self) -> list[Request]:
        """Runs the replica once, and notes how each module and the attention function are called."""

        def note_arguments(module: nn.Module, args: Any, kwargs: Any) -> Any:
            if isinstance(module, PreTrainedModel):
                parameters = inspect.signature(module.forward).parameters.values()
                if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
                    kwargs = {**kwargs, KEYWORD: True}
            self._arguments[module] = _copied({**dict(enumerate(args)), **kwargs})
            return args, kwargs

        unused = f"{self._name} has no layer that uses transformers' attention interface"
        with contextlib.ExitStack() as hooks, attending(Request.token_by_token) as requests:
            for module in self._paths:
                hooks.enter_context(module.register_forward_pre_hook(note_arguments, with_kwargs=True))
                hooks.enter_context(
                    module.register_forward_hook(lambda m, _, y: self._outputs.update({m: y}))
                )
            try:
                self.replica()
            except Exception as error:
                for request in requests:
                    request.check(self._name, self.replica.tokens)
                if not any(map(eager_attention, self._paths)):
                    raise ValueError(unused) from error
                raise ValueError(
                    f"{self._name} works on its attention mask or scores outside transformers' attention "
                    f"interface ({error!r})"
                ) from error
        if not requests:
            raise ValueError(unused)
        if max(Counter(request.module for request in requests).values()) > 1:
            raise ValueError(f"{self._name} calls an attention module more than once in a forward pass")
        return requests

    def _find_stack(self, requests: list[Request]) -> None:
        chains = [self._ancestors(request.module) for request in requests]
        shared = [module for module in chains[0] if all(module in chain for chain in chains)]
        stacks = [module for module in shared if isinstance(module, nn.ModuleList)]
        models = [x for x in shared if isinstance(x, PreTrainedModel) and x in self._arguments]
        if not stacks or "last_hidden_state" not in self._outputs[models[0]]:
            raise ValueError(f"{self._name} has no backbone with one list of decoder layers")
        self._stack, self.backbone = stacks[-1], models[0]

    def _sort(self, requests: list[Request]) -> list[AttentionLayer]:
        """The layers that convert. An unusual windowed one stays, and so does one that borrows its keys."""
        reach = getattr(self._config, "max_position_embeddings", None) or float("inf")
        layers: list[AttentionLayer] = []
        reasons: list[str] = []
        for request in requests:
            maker = next(x.module for x in requests if x.k is request.k)
            lender = next((x.number for x in layers if x.name == self._inside(maker)), None)
            has_store = any(isinstance(x, UserDict) for x in self._arguments[request.module].values())
            if maker is not request.module and (lender is None or not has_store):
                continue
            window = request.window if request.window is not None and request.window < reach else None
            try:
                layers.append(self._describe(request, window, lender))
            except ValueError as error:
                if window is not None:
                    reasons.append(f"sliding window attention that MSA does not compute: {error}")
                elif isinstance(error, Untraceable):
                    reasons.insert(0, f"attention that no indexer can imitate: {error}")
                else:
                    raise
        if not layers:
            raise ValueError(f"{self._name} has only {reasons[0]}")
        if len({layer.number for layer in layers}) < len(layers):
            raise ValueError(f"{self._name} has several attention modules in one decoder layer")
        if len({(layer.kv_heads, layer.head_dim) for layer in layers if layer.window is None}) > 1:
            raise ValueError(
                f"{self._name} has full-attention layers whose KV heads differ in number or size"
            )
        return layers

    def _describe(self, request: Request, window: int | None, lender: int | None) -> AttentionLayer:
        request.check(self._name, self.replica.tokens)
        if window is not None:
            self._by_text_tower.get(request.module, request).check_window(self._name)
        module, arguments = request.module, self._arguments[request.module]
        reached = KEYWORD in arguments or any(isinstance(x, MaskRequest) for x in arguments.values())
        if not reached or not self._hands_on(module, arguments):
            raise ValueError(f"{self._name} does not pass keywords down to its attention function")
        if getattr(module, "indexer", None) is not None:
            raise ValueError(f"{self._name} has sparse attention of its own, which is not MSA")
        if request.q.shape[::2] != (1, TOKENS) or request.k.shape[::2] != (1, TOKENS):
            raise ValueError(f"{self._name} attends to other tokens than those of its input")
        if not request.is_the_ops():
            raise ValueError(
                f"{self._name}'s attention is not a causal softmax of scaled products: it has a cap, "
                "a bias or sinks of an unusual kind, or it sees later tokens"
            )
        number = int(self._paths[module].removeprefix(self._paths[self._stack]).split(".")[1])
        heads_of = partial(self._heads_of, module, lender is not None)
        found = Projections(module, arguments, heads_of, self.replica.generator)
        if lender is not None and not torch.equal(found.order, self.projections[lender].order):
            raise Untraceable("it rotates its queries in another way than the keys that it borrows")
        self.projections[number] = found
        makers = (x for x, output in self._outputs.items() if output is arguments[found.hidden])
        self.input_norms[number] = next((self._inside(x) for x in makers if "Norm" in type(x).__name__), None)
        return mixers.Attention(
            name=self._inside(module),
            number=number,
            heads=request.q.shape[1],
            kv_heads=request.k.shape[1],
            head_dim=request.q.shape[3],
            scale=request.scale,
            hidden=found.hidden,
            tables=found.tables,
            table_channels=found.table_channels,
            normalises_heads=found.sources[0].normalised,
            is_standard=self._is_standard(request, len(found.table_channels)),
            window=window,
            has_sinks=request.sinks is not None,
            chunked=window is not None and request.is_chunked,
            lender=lender,
        )

    @cached_property
    def _by_text_tower(self) -> dict[nn.Module, Request]:
        """The calls with the backbone's own masks, if the model around it makes others.

        Those may look each token up in a table of images, and are checked in every forward.
        """
        with attending(Request.token_by_token) as requests:
            if isinstance(self._arguments[self.backbone].get("attention_mask"), dict):
                self.backbone(input_ids=self.replica.tokens, use_cache=False)
        return {request.module: request for request in requests}

    def _is_standard(self, request: Request, rotated: int) -> bool:
        args, kwargs = _split(self._arguments[request.module])
        with attending(Request.as_the_op_does):
            return modules.is_standard_attention(self.replica, request.module, args, kwargs, rotated)

    def _request_of(
        self, module: nn.Module, weights: Mapping[str, Tensor], arguments: Mapping[Place, Any]
    ) -> Request:
        args, kwargs = _split(arguments)
        # Borrowed values may be of other tokens than these.
        with attending(lambda request: request.q.transpose(1, 2).contiguous()) as requests:
            if weights:
                torch.func.functional_call(module, dict(weights), args, kwargs)
            else:
                module(*args, **kwargs)
        check_keywords(requests[0].keywords, [KEYWORD])
        return requests[0]

    def _heads_of(self, module: nn.Module, borrows: bool, *call: Any) -> Heads:
        request = self._request_of(module, *call)
        return tuple(x[0].transpose(0, 1).cpu() for x in ([request.q] if borrows else [request.q, request.k]))

    def _goes_by_order(self, requests: list[Request]) -> bool:
        def changed(module: nn.Module, change: Callable[[Tensor], Tensor]) -> Request:
            return self._request_of(module, {}, tree_map_only(Tensor, change, self._arguments[module]))

        converted = (x for x in requests if x.module in self._converted)
        if any(order.minds_order(x, partial(changed, x.module)) for x in converted):
            return True
        return order.counts_places(self.replica, self._stack, {x.module for x in requests})

    def _hands_on(self, module: nn.Module, arguments: Mapping[Place, Any]) -> bool:
        """In the model's own mode, so that this call also shows any attention dropout."""
        module.training = self._training
        try:
            return KEYWORD in self._request_of(module, {}, {**arguments, KEYWORD: True}).keywords
        except TypeError:
            return False
        finally:
            module.training = False

    def _compare(self, expected: Tensor) -> None:
        def answer(request: Request) -> Tensor:
            converted = request.module in self._converted
            return request.as_the_op_does() if converted else request.as_the_family_does()

        try:
            with attending(answer):
                result = self.replica.result()
        except Exception as error:
            raise ValueError(f"{self._name}'s rotary embedding cannot be made exact ({error!r})") from error
        if not agree(result, expected):
            raise ValueError(
                f"{self._name} computes something else through transformers' attention interface "
                "than with eager attention"
            )

    def _find_mixing(self, native: list[Request]) -> tuple[list[Mixer], str | None, bool]:
        """The mixers beside the op's, any limit on moving tokens, and whether positions are absolute.

        It runs some of the tokens with their positions. Without attention, their results must not change.
        """
        tokens, recurrences = self.replica.tokens, list(self._take_out_recurrences())
        positions = torch.arange(tokens.shape[1], device=tokens.device)[None]

        def result(tokens: Tensor, positions: Tensor) -> Tensor:
            mask = torch.ones_like(tokens, dtype=torch.bool)
            return self.replica.result(tokens, position_ids=positions, attention_mask=mask)

        with attending(Request.token_by_token):
            whole = self.replica.result(tokens)
            try:
                clean = agree(result(tokens[:, _SOME], positions[:, _SOME]), whole[:, _SOME])
            except Exception:  # it cannot be told its positions
                clean = False
            others = list(filter(None, (self._other_mixer(layer, clean) for layer in self._stack)))
        absolute = not clean or bool(native)
        if not absolute:
            with attending(Request.as_the_op_does):
                whole = self.replica.result(tokens)
                # The near one first: a learned table has no entry for the far one.
                absolute = not all(agree(result(tokens, positions + shift), whole) for shift in (5, 2**20))
        limit = None
        if not clean and not others:
            limit = _BY_ORDER
        elif "longrope" in rope_types(self._config):
            limit = "the frequencies of its longrope depend on the longest document"
        return [*recurrences, *others, *map(self._own_attention, native)], limit, absolute

    def _own_attention(self, request: Request) -> Mixer:
        name = self._inside(request.module)
        if not isinstance(request.mask, MaskRequest):
            return mixers.SelfMaskedAttention(name)
        return mixers.ChunkedAttention(name) if request.is_chunked else mixers.OwnAttention(name)

    def _take_out_recurrences(self) -> Iterator[Mixer]:
        """Those that we compute. In the replica they then mix nothing, so that whatever else does shows."""
        stressed: set[Any] = set()
        for number, layer in enumerate(self._stack):
            for module in filter(is_recurrent, layer.modules()):
                call = self._arguments.get(module, {}), self._outputs.get(module)
                if found := find_forward(module, *call, stressed):
                    module.forward = partial(argument_at, found[0])
                    yield Recurrence(self._inside(module), number, *found)
                    if KEYWORD not in self._arguments[module]:
                        yield PassingLayer(self._inside(layer))

    def _other_mixer(self, layer: nn.Module, clean: bool) -> Mixer | None:
        """What mixes a layer's tokens outside attention, however little that shows with made-up weights."""
        for module in filter(is_recurrent, layer.modules()):
            if "forward" not in vars(module):
                return OwnRecurrence(self._inside(module))
        if clean or layer not in self._arguments:
            return None
        args, kwargs = _split(self._arguments[layer])
        if not args or args[0].shape[:2] != (1, TOKENS):
            return None
        # Does the last token's result depend on the others?
        shuffled = torch.cat([args[0][:, :-1].flip(1), args[0][:, -1:]], dim=1)
        results = (tree_leaves(layer(x, *args[1:], **kwargs))[0][:, -1] for x in (shuffled, args[0]))
        return None if agree(*results) else OwnRecurrence(self._inside(layer))
