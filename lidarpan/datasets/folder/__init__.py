"""The `folder` layout: a directory of user-provided scans and labels."""
