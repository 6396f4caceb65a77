"""Sparse attention in transformers' models. Each file imports only from those below it.

load/           reads pretrained and converted models from their files
convert/        the public functions that change a model; `install.py` applies the changes in order
adapters.py     makes peft train and store the indexers
probe/          runs a replica of the model to find its `Anatomy`
mixers.py       the kinds of layer: how each runs, packs and shards
run/            one call: `causal_lm.py`, then `backbone.py`, which starts the `ForwardPass`
rotary.py       makes a family's RoPE exact; `fast_forwards.py` has faster forwards for other modules
conversion.py   the one owner of a converted model's changes, each an entry of an `overrides.Override`

A forward goes: `run.causal_lm.around_model`, `run.backbone.around_backbone`, `mixers.Attention.around`,
the family's projections, `mixers.Attention._attend`, `nn.call.MSACall.attend`, the op, a backend.
"""
