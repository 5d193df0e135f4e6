"""Folders that deploy a built model elsewhere."""
