"""What takes an optimizer step: DeepSpeed's engines, their config and the optimizer."""
