"""The Admin pages: connections, Variables, pools, workers, users, the audit log and the configuration."""
