"""The Triton implementation of the RNN cell."""
