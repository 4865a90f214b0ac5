"""A study cross-validates many small networks on a table, and trains them together if it can."""
