"""Task logs. Each attempt has one."""
