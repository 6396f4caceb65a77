"""The op: its checks, selection, autograd and compiled form, for every backend and strategy."""
