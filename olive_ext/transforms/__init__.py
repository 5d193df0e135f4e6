"""The options and the transform of each streaming pass, free of Olive."""
