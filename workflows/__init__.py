"""The shipped workflows. This file makes the folder a package, which editable installs need to find it."""
