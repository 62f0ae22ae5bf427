"""Renders result rows as HTML and plots. Nothing here runs an operator."""
