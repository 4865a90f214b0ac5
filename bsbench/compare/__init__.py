"""Tuning, final seeds and the ladder of budgets: it makes jobs, and reads their outcomes."""
