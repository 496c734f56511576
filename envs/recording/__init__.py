"""Whole episodes, kept as they are played and saved at the end: as an `.npz` file, or as a Minari dataset."""
