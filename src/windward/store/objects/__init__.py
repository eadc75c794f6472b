"""Content that is too large for a row: object storage, and the files of large XComs."""
