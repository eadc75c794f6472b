"""Looks at the data behind an asset: for a gate, when there is an event, and for a watcher, to find one."""
