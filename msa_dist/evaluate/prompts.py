"""The prompts that a command's `tasks` options ask for."""

from collections.abc import Iterator
from itertools import product

from msa_dist.errors import UserError
from msa_dist.evaluate.options import TaskOptions
from msa_dist.evaluate.runner import Document
from msa_dist.evaluate.setup import Setup, require_at_least
from msa_dist.evaluate.tasks import draw_prompt

_AMPLE_PROMPT = 1024  # has room for any trial of any task


class TaskPrompts:
    """Refuses at once what would be refused after the model has run. Each `seed` has facts of its own.

    Attributes:
        cases: Each task with each length, or none without trials.
    """

    def __init__(self, setup: Setup, tasks: TaskOptions, seed: str, section: str = "tasks") -> None:
        require_at_least(0, **{f"{section}.trials": tasks.trials})
        self._setup, self._trials, self._seed = setup, tasks.trials, seed
        lengths = sorted(set(tasks.lengths or [setup.seq_len]))
        self.cases = list(product(dict.fromkeys(tasks.names), lengths)) if tasks.trials else []
        if not tasks.trials:
            return
        if not tasks.names:
            raise UserError(f"{section}.names is empty: name a task, or pass --{section}.trials 0")
        require_at_least(1, **{f"{section}.lengths": lengths[0]})
        try:
            for task in tasks.names:
                list(self.of(task, min(lengths[0], _AMPLE_PROMPT)))
        except UserError as error:
            raise UserError(f"{error}: raise {section}.lengths, or pass --{section}.trials 0") from None

    def of(self, task: str, length: int) -> Iterator[Document]:
        """A trial is the same whatever else is measured, and has the same facts at every length."""
        for trial in range(self._trials):
            filler = self._setup.filler(length, trial)
            yield draw_prompt(task, self._setup.tokenizer, filler, f"{self._seed} {trial}")
