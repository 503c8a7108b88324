"""Device code: the prefill, the decoding loop, speculation and beams."""
