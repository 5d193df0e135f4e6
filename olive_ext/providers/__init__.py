"""What differs between execution providers, as data."""
