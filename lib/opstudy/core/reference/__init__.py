"""Turns any PyTorch function into a reference with a noise scale. docs/any-function.md has the method."""
