"""Channel pruning to a FLOP budget, and recovery by distillation."""
