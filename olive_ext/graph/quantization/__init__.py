"""Finds a graph's weights, chooses how to quantize each, and rewrites the nodes that use them."""
