"""The server around the scheduler: its loop, its workers, and the slow work that a step must not wait for."""
