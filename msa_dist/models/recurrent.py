"""The layers that mix tokens by a convolution or a recurrence."""

from msa_dist.models.anatomy import Mixer


class Convolution(Mixer):
    """It would read across the start of a document or a shard."""

    unpackable = "it mixes tokens outside attention, by a convolution"


class Recurrence(Mixer):
    """Linear attention or a state-space scan. Its state would pass from one document into the next."""

    unpackable = "it mixes tokens outside attention, by a recurrence"
