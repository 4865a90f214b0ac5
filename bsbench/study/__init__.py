"""Cross-validation on tables: many small networks, trained together where that is possible."""
