"""Runs in the server from which `tests.ranks` forks, and imports the modules that it was asked for."""

import contextlib
import gc
import importlib
import os

gc.disable()
for name in os.environ.pop("PRELOAD").split():
    # Another release may lack a module, which costs only time.
    with contextlib.suppress(ImportError):
        importlib.import_module(name)
# A collection in a fork would walk, and so copy, all that the imports made.
gc.freeze()
gc.enable()
