"""The one owner of run state, and the ways to reach it."""
