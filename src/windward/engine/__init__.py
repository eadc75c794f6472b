"""The scheduling rules, as functions on in-memory state. The engine does no I/O and reads no clock.

Read it in this order: `state`, `trigger_rules`, `run`, `attempts`, `admission`, `ready_queue`, `run_creation`,
`run_queue`.
"""
