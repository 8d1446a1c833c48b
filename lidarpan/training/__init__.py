"""The training loop, task balancers, optimizer and run directory."""
