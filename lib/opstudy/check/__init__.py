"""Decides whether outputs are correct: the acceptance rule, the guards and the diagnosis."""
