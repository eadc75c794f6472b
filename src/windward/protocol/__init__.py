"""The messages that processes exchange, and the encoding of users' values."""
