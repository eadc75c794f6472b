"""Plain typed data that every layer shares."""
