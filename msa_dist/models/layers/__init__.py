"""Exact or faster forwards for single modules."""
