"""The commands' parameters and help. Each imports what it needs only when it runs."""
