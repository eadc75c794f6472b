"""The built-in operators, written on the SDK as a user's own would be."""
