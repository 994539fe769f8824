"""The journal: its format, its writer and its reader."""
