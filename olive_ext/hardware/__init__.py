"""What this machine has, and what a process uses of it."""
