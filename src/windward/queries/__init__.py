"""Answers from the store alone, for the command line, the pages, running tasks and the scheduler itself."""
