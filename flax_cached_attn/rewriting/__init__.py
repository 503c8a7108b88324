"""Rewrites a traced model to read its weights as stored and to update its cache in place."""
