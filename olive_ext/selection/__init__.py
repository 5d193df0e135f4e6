"""Measuring candidates, choosing among them, and reporting."""
