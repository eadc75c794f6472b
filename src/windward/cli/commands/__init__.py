"""The commands of the CLI, by subject. A module is imported only when one of its commands is run."""
