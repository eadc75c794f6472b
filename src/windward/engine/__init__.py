"""Pure decisions about runs and tasks. Nothing here reads a clock, a database or a process."""
