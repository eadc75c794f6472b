"""Operators that call a function in another interpreter."""
