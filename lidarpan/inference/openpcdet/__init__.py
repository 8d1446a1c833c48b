"""Converts OpenPCDet checkpoints: `config` parses their settings, and `spec` and `weights` translate them."""
