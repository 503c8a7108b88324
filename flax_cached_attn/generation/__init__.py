"""Generation from any model that keeps the contract in `docs/your-model.md`."""
