"""The user's objects as tensor files and JSON layouts, and back again."""
