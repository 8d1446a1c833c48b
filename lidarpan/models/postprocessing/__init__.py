"""Postprocessing of head outputs: panoptic fusion."""
