"""Plain typed data that all other packages share: specs, stored records, states and reasons."""
