"""Recipes: their keys, and the model config and phases that follow from them."""
