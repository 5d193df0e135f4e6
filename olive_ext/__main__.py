"""`python -m olive_ext` is the `olive-ext` command."""

from olive_ext.cli.main import main

main()
