"""Encryption at rest, and masking."""
