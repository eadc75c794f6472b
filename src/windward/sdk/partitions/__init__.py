"""Partitioned assets: how an event's key leads to a consumer's partitions, and when one of those is complete."""
