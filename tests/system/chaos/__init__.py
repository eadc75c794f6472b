"""The real scheduler, engine and store under random work and random faults. A seed determines the whole history."""
