"""The `"cache"` collection: its leaves, how tokens are stored, and operations on it."""
