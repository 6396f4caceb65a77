"""Readies a process from which others will fork: imports the modules that PRELOAD names."""

import contextlib
import functools
import gc
import importlib.util
import os
import sys

gc.disable()
for name in os.environ.pop("PRELOAD").split():
    # Another release may lack a module, which costs only time.
    with contextlib.suppress(ImportError):
        importlib.import_module(name)
if "peft" in sys.modules and importlib.util.find_spec("bitsandbytes"):
    importlib.import_module("msa_dist.nn.nf4").import_bitsandbytes()
if "deepspeed" in sys.modules:
    import cpuinfo

    # Each rank's first engine would start another Python and wait a second for this.
    cpuinfo.get_cpu_info = functools.partial(dict, cpuinfo.get_cpu_info())
# A collection in a fork would walk, and so copy, all that the imports made.
gc.freeze()
gc.enable()
