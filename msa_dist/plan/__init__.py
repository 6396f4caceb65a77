"""Predicts a recipe's memory, traffic and step time on a cluster, without a GPU and without weights."""
