"""Pages about runs: the run list, clear and mark, backfills and approvals."""
