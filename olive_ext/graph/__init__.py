"""Building and rewriting graphs without reading their weights."""
