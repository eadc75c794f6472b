"""Operators that call a function in a virtual environment or another Python interpreter."""
