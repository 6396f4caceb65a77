"""The training loop: its phases, batches and metrics."""
