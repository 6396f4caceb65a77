"""`msa-dist doctor`."""

import argparse
import sys
from itertools import groupby
from pathlib import Path

import torch
import torch.distributed as dist

from msa_dist.cluster.startup import choose_device, launched_ranks, start_ranks
from msa_dist.doctor.checks import examine, versions
from msa_dist.kernels import BACKENDS


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="msa-dist doctor",
        description="Reports versions and devices, and checks the kernels against the reference. Under "
        "torchrun it checks every rank, every strategy and the shared storage. Exits with 1 on a failure.",
    )
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default=default_device, help="default: %(default)s"
    )
    # Flash-MSA's kernels take neither packed documents nor the strategies that are checked.
    backends = [name for name in ("auto", *BACKENDS) if name != "flash_msa"]
    parser.add_argument("--backend", choices=backends, default="auto")
    parser.add_argument(
        "--timeout", type=int, default=300, help="seconds to wait for other ranks (%(default)s)"
    )
    parser.add_argument(
        "--output_dir", type=lambda name: Path(name).expanduser(), help="a job's, which all ranks must share"
    )
    options = parser.parse_args(argv)

    def show(*lines: str) -> None:
        if launched_ranks()[0] == 0:
            print(*lines, sep="\n", flush=True)

    show(*(f"{name:<19}{version}" for name, version in versions().items()), "")
    device = choose_device(options.device, option="device")
    start_ranks(device, options.timeout)
    healthy = True
    for findings in examine(device, options.backend, options.output_dir):
        healthy &= all(finding.passed for finding in findings)
        for (passed, detail), alike in groupby(findings, key=lambda x: (x.passed, x.detail)):
            first, *others = (finding.rank for finding in alike)
            ranks = f"ranks {first}-{others[-1]}" if others else f"rank {first}"
            show(f"{'ok' if passed else 'FAILED':<8}{findings[0].check:<17}{ranks:<13}{detail}")
    # torchrun ends all ranks when one exits, so none may before the report is out.
    dist.barrier()
    dist.destroy_process_group()
    if not healthy:
        sys.exit(1)
