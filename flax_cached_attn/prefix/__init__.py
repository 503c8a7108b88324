"""The store of prompt prefixes that later requests reuse."""
