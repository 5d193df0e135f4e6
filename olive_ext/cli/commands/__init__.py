"""One file for each command. Heavy imports stand inside the functions, which keeps `--help` quick."""
