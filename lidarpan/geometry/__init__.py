"""Rigid transforms, sweep accumulation, BEV map resampling and assignment, on plain arrays."""
