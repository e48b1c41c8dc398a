"""Products, factorizations and transforms."""
