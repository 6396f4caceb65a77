"""A vLLM platform on which its CUDA wheel runs without a GPU.

Its engine, caches and models are as they ship. Triton's kernels are interpreted, and torch's ops stand in for
those in C++.
"""

import importlib.util
import sys

import torch


def register():
    return f"{__name__}.Platform"


def _experts(out, x, gate_up, down, gate_up_bias, down_bias, weights, chosen, *_):
    gate, up = torch.einsum("th,tkih->tki", x, gate_up[chosen]).chunk(2, 2)
    out.copy_(
        torch.einsum("tki,tkhi,tk->th", torch.nn.functional.silu(gate) * up, down[chosen], weights.to(x))
    )


def _skip_init(package):
    spec = importlib.util.find_spec(f"vllm.models.{package}")
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)


def __getattr__(name):
    """vLLM asks for the class while it is itself being imported."""
    if name != "Platform":
        raise AttributeError(name)
    from triton.runtime.autotuner import Autotuner
    from vllm.platforms.cpu import CpuPlatform

    class Platform(CpuPlatform):
        @classmethod
        def import_kernels(cls):
            pass

        @classmethod
        def check_and_update_config(cls, config):
            compilation = config.compilation_config
            as_on_a_gpu = compilation.mode  # in pieces between the attention ops
            super().check_and_update_config(config)
            compilation.mode, compilation.compile_sizes, compilation.custom_ops = as_on_a_gpu, [], ["none"]

        @classmethod
        def get_pass_manager_cls(cls):
            passes = importlib.import_module("vllm.compilation.passes.utility.fix_functionalization")
            passes.FixFunctionalizationPass.__call__ = lambda self, graph: None  # it looks up C++ ops
            return super().get_pass_manager_cls()

        @classmethod
        def get_attn_backend_cls(cls, *args, **kwargs):
            return "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"

    importlib.import_module("tests.interpreter")
    Autotuner.prune_configs = lambda self, _: self.configs[-1:]  # the smallest tiles
    Autotuner._bench = lambda *args, **kwargs: [0]
    # M3's package imports its whole model, and torchvision, which does not load beside a CPU build of torch.
    _skip_init("minimax_m3")
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.prepack_moe_weight = lambda weight, packed, isa: packed.copy_(weight)
    torch.ops._C.cpu_fused_moe = _experts
    torch.ops._C.cpu_topk_topp_exact = lambda logits, k, p: None  # only the warm-up samples
    torch.ops._C.silu_and_mul = None  # looked up, but not called
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    globals()[name] = Platform
    return Platform
