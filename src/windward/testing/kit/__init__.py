"""The test kit: what `windward.testing` exports."""
