"""The built-in operators, sensors and hooks. They use only the SDK, as a user's own would."""
