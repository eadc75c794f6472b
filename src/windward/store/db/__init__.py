"""Database access: connections, transactions, tables, column types and maintenance."""
