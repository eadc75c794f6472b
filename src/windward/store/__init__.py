"""The database schema and every query, with one module for each subject."""
