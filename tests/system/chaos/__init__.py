"""The real scheduler, engine and store under random work and random faults. All of a history follows from its seed."""
