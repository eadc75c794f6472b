"""Helpers that tests share: servers, clients, fake clocks and Windward instances."""
