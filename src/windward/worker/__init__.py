"""Claim launches, hold their leases, and run them under a supervisor."""
