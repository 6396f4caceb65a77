"""A vLLM plugin that serves converted models sparse. Only `servable` may be imported without vLLM."""
