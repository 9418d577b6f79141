"""offbeat beside TRL's GRPOTrainer. docs/performance.md has the method and the current figures."""
