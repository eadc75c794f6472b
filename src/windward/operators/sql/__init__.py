"""Hooks, operators and checks for SQL databases."""
