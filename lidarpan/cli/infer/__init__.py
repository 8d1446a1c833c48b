"""The `infer` command: its options and its console output."""
