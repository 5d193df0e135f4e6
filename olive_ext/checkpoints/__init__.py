"""Checkpoints on disk or on the Hub, read into a decoder description and recipes."""
