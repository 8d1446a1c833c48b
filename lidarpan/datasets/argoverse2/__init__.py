"""The Argoverse 2 Sensor dataset."""
