"""Asset events: delivery to consumers, event filters, partitions and watchers."""
