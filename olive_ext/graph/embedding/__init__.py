"""Graphs that turn each text into one vector."""
