"""Builds a plan from the user's arguments and executes it row by row."""
