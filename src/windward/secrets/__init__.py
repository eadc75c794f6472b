"""Encryption at rest, masking of secrets in output, and the export files of Variables and connections."""
