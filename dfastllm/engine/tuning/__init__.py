"""Faster ways to run a loaded model. Each is checked against the plain way before it is used."""
