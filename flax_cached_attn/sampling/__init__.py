"""From logits to a token. Nothing here knows a model."""
