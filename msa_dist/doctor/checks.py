"""Checks that this installation, its devices and its network compute MSA correctly."""

import platform
import shutil
import socket
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from msa_dist import ContextParallel, Layout, msa_attention
from msa_dist.cluster.ranks import check_shared, from_every_rank
from msa_dist.doctor.links import measure_links
from msa_dist.errors import UserError
from msa_dist.kernels import load_backend
from msa_dist.op.self_check import CU_SEQLENS, Sizes, compare
from msa_dist.parallel.mesh import Mesh

_PACKAGES = ("msa-dist", "torch", "triton", "nvidia-cutlass-dsl", "transformers", "deepspeed", "datasets")
_MOST_HEAD_RANKS = 8


class Finding(NamedTuple):
    check: str
    rank: int
    passed: bool
    detail: str


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = "not installed"
    return found | {"CUDA": torch.version.cuda or "not in this build of torch"}


def examine(device: torch.device, backend: str, output_dir: Path | None = None) -> Iterator[list[Finding]]:
    """Collective. Yields every rank's finding for one check after another, up to the first that fails."""
    checks: dict[str, Callable[[], str]] = {
        "device": partial(_describe, device),
        "backend": partial(_chosen_backend, backend, device),
        "versions": _same_versions,
    }
    if backend != "torch" and (backend != "auto" or device.type == "cuda"):
        # Two checks, since a rank that cannot read its tiles would miss the collective.
        checks |= {"tiles": partial(_tiles, device), "same tiles": _same_tiles}
    checks["kernels"] = partial(_compare, device, backend, None)
    checks["all-reduce"] = partial(_all_reduce, device)
    if output_dir is not None or dist.get_world_size() > 1:
        checks["storage"] = partial(_storage, output_dir)
    for name, cp in _strategies().items():
        checks[name] = partial(_compare, device, backend, cp.layout(CU_SEQLENS))
    if dist.get_world_size() > 1:
        checks["links"] = partial(measure_links, device)
    for name, check in checks.items():
        try:
            passed, detail = True, check()
        except Exception as error:
            passed, detail = False, f"{type(error).__name__}: {error}"
        findings = from_every_rank(Finding(name, dist.get_rank(), passed, detail))
        yield findings
        if not all(finding.passed for finding in findings):
            return


def _strategies() -> dict[str, ContextParallel]:
    """The strategies to check. As in the recipes, the heads are split among at most a node's ranks."""
    ranks = dist.get_world_size()
    if ranks == 1:
        return {}
    degrees = [degree for degree in range(2, _MOST_HEAD_RANKS + 1) if ranks % degree == 0]
    strategies, whole = {}, Mesh.current(cp=ranks).cp_peers()
    if degrees:
        strategies["heads"] = ContextParallel(Mesh.current(cp=degrees[-1]).cp_peers(), strategy="heads")
    strategies |= {name: ContextParallel(whole, strategy=name) for name in ("allgather", "ring")}
    if inner := [degree for degree in degrees if degree < ranks]:
        for name in ("allgather", "ring"):
            strategies[f"heads+{name}"] = ContextParallel(whole, strategy=name, head_degree=inner[-1])
    return strategies


def _storage(output_dir: Path | None) -> str:
    """Checks that all ranks share `output_dir`. Without one, it only reports on the working folder."""
    folder = Path.cwd() if output_dir is None else output_dir.absolute()
    # Rank 0 chooses, since an output_dir may not exist yet.
    folder = from_every_rank(next(path for path in (folder, *folder.parents) if path.exists()))[0]
    try:
        check_shared(folder, "output_dir")
    except UserError as error:
        if output_dir is not None:
            raise
        return f"not checked, for want of --output_dir. The working folder would not do: {error}"
    free = from_every_rank(shutil.disk_usage(folder).free)[0]
    return f"all ranks write to the same {folder}, which has {free / 1e9:,.0f} GB free"


def _describe(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{socket.gethostname()}: CPU"
    gpu = torch.cuda.get_device_properties(device)
    return (
        f"{socket.gethostname()}: {gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, sm_{gpu.major}{gpu.minor}"
    )


def _chosen_backend(name: str, device: torch.device) -> str:
    """The name of the package in `kernels` that the backend is, or comes from."""
    backend = load_backend(name, device)
    return getattr(backend, "__name__", type(backend).__module__).split(".")[2]


def _same_versions() -> str:
    own = versions()
    first = from_every_rank(own)[0]
    if differences := [
        f"{name} is {own[name]}, on rank 0 {first[name]}" for name in own if own[name] != first[name]
    ]:
        raise RuntimeError("; ".join(differences))
    return "the same on every rank"


def _tiles(device: torch.device) -> str:
    from msa_dist.kernels.triton import tuning

    store = tuning.store()
    if sizes := sorted({entry.partition(" ")[2] for entry in store.tiles}):
        return f"tuned for {'; '.join(sizes)}, in {store.path}"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0):
        return "built in, and tuned on an H100 for heads of 128; for other sizes, run `msa-dist tune`"
    return (
        f"UNTUNED: {store.path.parent} has none for this GPU with these versions of Triton and msa-dist; "
        "run `msa-dist tune`"
    )


def _same_tiles() -> str:
    from msa_dist.kernels.triton import tuning

    own = tuning.store().tiles
    first = from_every_rank(own)[0]
    if differing := sorted({entry for entry, _ in own.items() ^ first.items()}):
        raise RuntimeError(
            f"rank 0 has other tiles for {'; '.join(differing)}, and so rounds differently. Tune once, on "
            "one kind of GPU, with MSA_DIST_TILES naming a folder that all nodes share"
        )
    return "the same on every rank"


def _all_reduce(device: torch.device) -> str:
    ranks = dist.get_world_size()
    values = torch.full((1 << 20,), dist.get_rank() + 1, device=device)
    dist.all_reduce(values)
    if (values != ranks * (ranks + 1) // 2).any():
        raise RuntimeError("the sum over the ranks is wrong")
    return f"{dist.get_backend()}, {ranks} rank(s)"


def _compare(device: torch.device, backend: str, layout: Layout | None) -> str:
    error = compare(msa_attention, device, backend, layout, Sizes())
    return f"selection, output, KL and gradients as the reference's, within {error:.0e}"
