"""Binds a converted model to transformers' Trainer, and to TRL's trainers, which build on it."""
