"""Builds, measures and promotes a matrix of models and workflows, unattended."""
