"""The Triton implementation of the Adam step."""
