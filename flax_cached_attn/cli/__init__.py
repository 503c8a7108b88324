"""The `flax-cached-attn` command. Nothing is imported here, so that `console` loads at once."""
