import gc
import importlib.util
import os
import shutil
import subprocess
import sys

import pytest
import torch

# No test, nor any process that it starts, reads the tiles that `msa-dist tune` stored for the developer.
os.environ["MSA_DIST_TILES"] = os.devnull

if not torch.cuda.is_available():
    # Triton reads this when a kernel is defined, so it must be set before any is imported.
    os.environ["TRITON_INTERPRET"] = "1"
    # Test tensors are small, and the ranks and pytest's workers already share the cores.
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
    # Inductor's pool of compilers would start a Python that imports torch again.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    # Without vector instructions it skips their trial builds, and most of the C++ headers.
    os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"
    importlib.import_module("tests.interpreter")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports leave a million objects that never die, and each full collection would walk them all."""
    gc.disable()
    try:
        return (yield)
    finally:
        if "peft" in sys.modules and importlib.util.find_spec("bitsandbytes"):  # or its import asks the hub
            importlib.import_module("msa_dist.nn.nf4").import_bitsandbytes()
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slow_to_interpret") and "interpreter" in item.name:
            item.add_marker(pytest.mark.slow)
    # Workers take whole files in this order. Those with no slow test go last, so that all finish together.
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_files)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


def pytest_runtest_logfinish():
    """Other workers share the GPU, and one test's cache can be a fifth of it."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture
def own_tiles(monkeypatch, tmp_path):
    """An empty store of tiles, for this process and those that it starts."""
    from msa_dist.kernels.triton import tuning

    monkeypatch.setenv("MSA_DIST_TILES", str(tmp_path / "tiles"))
    tuning._store.cache_clear()
    yield tuning.store()
    tuning._store.cache_clear()


@pytest.fixture
def network_namespaces():
    """Two network namespaces with one cable between them."""
    names = [f"msa{os.getpid()}n{node}" for node in range(2)]
    if not shutil.which("ip"):
        pytest.skip("needs the ip command")
    cable = [f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}"]
    addresses = [f"-n {name} address add 192.0.2.{node + 1}/24 dev cable" for node, name in enumerate(names)]
    links = [f"-n {name} link set {link} up" for name in names for link in ("lo", "cable")]
    try:
        for command in [*(f"netns add {name}" for name in names), *cable, *addresses, *links]:
            done = subprocess.run(["ip", *command.split()], capture_output=True, text=True)
            if done.returncode:
                pytest.skip(f"needs the right to make network namespaces: {done.stderr.strip()}")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)
