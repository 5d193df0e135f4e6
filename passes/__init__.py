"""The streaming transforms as Olive passes."""
