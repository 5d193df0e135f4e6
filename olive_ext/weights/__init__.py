"""Weights as recipes, with the one reader and the one writer."""
