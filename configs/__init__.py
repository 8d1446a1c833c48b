"""The shipped model configs."""
