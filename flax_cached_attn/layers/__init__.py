"""The linen modules."""
