"""The scheduler: it applies messages to the state of runs, one transaction at a time.

`scheduler` commits the steps, `routing` sends each message to its handler, and `scheduling_pass` does the rest of a
step. The other modules hold the handlers, by subject. They read the store and call `windward.engine` for the decisions.
"""
