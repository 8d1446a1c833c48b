"""ASPRS .las files, and their compressed form .laz."""
