"""Connections, Variables, pools, users and the server itself."""
