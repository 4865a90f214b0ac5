"""This package reads data sets into arrays and splits tables into folds. Nothing here trains."""
