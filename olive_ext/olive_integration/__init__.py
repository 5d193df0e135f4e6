"""Everything that reaches into the internals of Olive 0.13."""
