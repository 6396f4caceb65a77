"""One job at a time writes to an `output_dir`."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch.distributed as dist

from msa_dist.cluster import claim
from msa_dist.cluster.ranks import failing_together
from msa_dist.errors import UserError

log = logging.getLogger(__name__)


@contextlib.contextmanager
def owning(output_dir: Path) -> Iterator[Callable[[], None]]:
    """Collective. Rank 0 claims the folder. Yields a function that raises there once the claim is lost."""
    own = claim.Claim(output_dir / ".claims")

    def check() -> None:
        if dist.get_rank() == 0 and own.is_lost():
            raise UserError(
                f"another job has taken over {output_dir}, since this one was silent for "
                f"{claim.SILENCE_S:.0f} s: leave the run to that job"
            )

    with contextlib.ExitStack() as held:
        with failing_together():
            if dist.get_rank() == 0:
                _take(own, output_dir)
                held.callback(own.release)
        yield check


def _take(own: claim.Claim, output_dir: Path) -> None:
    try:
        output_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"output_dir cannot be made: {error}") from None
    told = False
    while not own.attempt():
        if own.rival:
            raise UserError(
                f"{output_dir} is in use by another job ({own.rival}): stop it, or choose a new output_dir"
            )
        if not told:
            log.info("Waiting up to %.0f s to see if the job in %s still runs", claim.SILENCE_S, output_dir)
            told = True
        time.sleep(claim.HEARTBEAT_S / 4)
