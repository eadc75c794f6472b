"""Hooks and operators for HTTP."""
