"""Context and expert parallelism under DeepSpeed."""
