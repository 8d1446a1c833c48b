"""spconv's global switches that other libraries assign."""

SPCONV_USE_DIRECT_TABLE = True
"""Selects a hash table in spconv, and is set by OpenPCDet. It has no effect here."""
