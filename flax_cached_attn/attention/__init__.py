"""What an attention layer does, as functions that know no framework."""
