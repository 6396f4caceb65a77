"""Finds out whether all ranks see one folder."""

import contextlib
import shutil
from pathlib import Path

import torch.distributed as dist

from msa_dist.cluster.ranks import failing_together, from_every_rank, shared_token
from msa_dist.errors import UserError


def check_shared(folder: Path, name: str) -> None:
    """Collective. Every rank writes a file into a folder that rank 0 has made, and rank 0 reads them."""
    token, rank = shared_token(), dist.get_rank()
    probe = folder / f".probe-{token}"  # a new name, of whose absence NFS has no memory
    try:
        with failing_together():
            if rank == 0:
                probe.mkdir()
        with failing_together(), contextlib.suppress(FileNotFoundError):
            (probe / str(rank)).write_text(token, encoding="ascii")
        ranks = range(dist.get_world_size() if rank == 0 else 0)
        if apart := from_every_rank([other for other in ranks if not (probe / str(other)).is_file()])[0]:
            raise UserError(
                f"{len(apart)} rank(s), the first being rank {apart[0]}, do not see rank 0's {folder}: "
                f"{name} must be on storage that all nodes share"
            )
    finally:
        if rank == 0:
            shutil.rmtree(probe, ignore_errors=True)
