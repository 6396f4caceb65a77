"""Mixtures of experts: finding them, spreading them over ranks, and balancing their load."""
