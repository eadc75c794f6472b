"""The server's one port."""
