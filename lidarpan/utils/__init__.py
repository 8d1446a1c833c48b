"""Device selection, file system and logging utilities."""
