"""The Triton implementation of an LSTM layer."""
