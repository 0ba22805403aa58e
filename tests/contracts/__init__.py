"""Rules that hold for every op."""
