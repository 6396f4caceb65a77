"""The owner of a converted model's changes. Nothing else replaces a `forward`, and no call changes one."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn

from msa_dist.memory.recompute import Recomputation
from msa_dist.models.anatomy import Anatomy
from msa_dist.models.new_indexers import NewIndexers
from msa_dist.models.overrides import Change, FastForward, Override, Wrapper, is_patched, override_of
from msa_dist.nn.config import MSAConfig
from msa_dist.nn.linear import base_linears
from msa_dist.nn.user_code import is_hooked, is_users_class, package_of

ATTRIBUTE = "msa_conversion"


class Conversion:
    """It lives on the backbone, and knows all other modules by name, so that users may replace or drop them.

    Attributes:
        whole_config: The converted model's, which in a multimodal one holds the backbone's.
        recomputation, tiled, fused: What `recompute_layers`, `tile_mlp` and `fuse_layers` have set.
        new_indexers: Those that `convert` made.
    """

    def __init__(self, backbone: nn.Module, anatomy: Anatomy, whole_config: Any) -> None:
        self.backbone: Any = backbone
        self.anatomy, self.whole_config = anatomy, whole_config
        self.recomputation: Recomputation | None = None
        self.tiled = self.fused = False
        self.new_indexers = NewIndexers(backbone)
        self._family = package_of(type(backbone).forward)
        vars(backbone)[ATTRIBUTE] = self

    @property
    def settings(self) -> MSAConfig:
        return self.backbone.msa

    @property
    def layers(self) -> nn.ModuleList:
        return self.backbone.get_submodule(self.anatomy.stack)

    def module(self, name: str) -> Any:
        """The backbone's module of that name, or None if it is gone, as on another pipeline stage."""
        try:
            return self.backbone.get_submodule(name)
        except AttributeError:
            return None

    def mlps(self, number: int) -> list[nn.Module]:
        """Of a decoder layer. One of another pipeline stage has none."""
        found = (getattr(self.layers[number], name, None) for name in self.anatomy.mlps[number])
        return [mlp for mlp in found if mlp is not None]

    def linear_layers(self) -> Iterator[tuple[int, str, nn.Linear]]:
        """Each with its decoder layer's number and its name in that. Indexers and adapters are left out."""
        for number, layer in enumerate(self.layers):
            for name, module in base_linears(layer):
                yield number, name, module

    def is_users_class(self, module: nn.Module) -> bool:
        return is_users_class(module, self._family)

    def find_user_code(self, model: nn.Module | None = None) -> set[nn.Module]:
        """The modules that the user has hooked, patched or written, and all that hold one of those."""
        found: set[nn.Module] = set()

        def visit(module: nn.Module) -> bool:
            inside = [visit(child) for child in module._modules.values() if child is not None]
            if any(inside) or is_patched(module) or is_hooked(module) or self.is_users_class(module):
                found.add(module)
            return module in found

        visit(self.backbone if model is None else model)
        return found

    def wrap(self, module: nn.Module, change: Change, wrapper: Wrapper, keywords: Sequence[str] = ()) -> None:
        """Puts `wrapper` around the module's forward, in place of an earlier one for the same change."""
        override = _overridden(module)
        override.wrappers = dict(sorted({**override.wrappers, change: wrapper}.items()))
        override.keywords = keywords or override.keywords

    def use_fast_forward(
        self,
        module: nn.Module,
        function: Callable[..., Any],
        bypassed: Sequence[str] = (),
        functions: Sequence[str] = (),
    ) -> bool:
        """Returns whether this `FastForward` runs. None stands for user code, which no probe sees all of."""
        if is_patched(module) or self.is_users_class(module):
            return False
        override = _overridden(module)
        override.fast = FastForward(module, function, bypassed, functions)
        return override.fast_function() is not None


def _overridden(module: nn.Module) -> Override:
    if (override := override_of(module)) is None:
        override = vars(module)["forward"] = Override(module)
    return override


def keeping_overrides(model: nn.Module, method: str, *args: Any, **kwargs: Any) -> Any:
    """Calls a method that replaces some forwards, and puts ours back around what it leaves."""
    overrides = list(filter(None, map(override_of, model.modules())))
    try:
        return getattr(type(model), method)(model, *args, **kwargs)
    finally:
        for override in overrides:
            if (left := vars(override.module).get("forward")) is not override:
                override.found, vars(override.module)["forward"] = left, override


def _follow_replacement(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    """A new head, as from `resize_token_embeddings`, rotary embedding or MLP gets the old one's change."""
    old = override_of(parent._modules.get(name))
    if old is not None and type(new) is type(old.module) and new is not None and override_of(new) is None:
        for change in {Change.CHUNKED_HEAD, Change.EXACT_ROPE, Change.TILES} & old.wrappers.keys():
            _overridden(new).wrappers[change] = old.wrappers[change]


nn.modules.module.register_module_module_registration_hook(_follow_replacement)


def find_conversion(model: nn.Module) -> Conversion | None:
    """Also through the wrappers of peft, DDP or DeepSpeed."""
    return next((vars(module)[ATTRIBUTE] for module in model.modules() if ATTRIBUTE in vars(module)), None)


def conversion_of(model: nn.Module) -> Conversion:
    if (conversion := find_conversion(model)) is None:
        raise ValueError(f"this {type(model).__name__} is not converted: call msa_dist.convert on it first")
    return conversion
