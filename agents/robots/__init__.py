"""Legged robots: what an MJCF file and a trainer's settings say, short of playing an episode."""
