"""Reads pretrained and converted models from their files."""
