"""What every part shares: argument checks, sharding, pytrees and jaxprs."""
