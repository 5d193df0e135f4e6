"""Rewrites a workflow of Olive's own passes into one of the streaming passes."""
