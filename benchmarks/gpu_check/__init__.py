"""`make gpu-check`: tests, a comparison with the CPU, a training run, timings and profiles, in one report."""
