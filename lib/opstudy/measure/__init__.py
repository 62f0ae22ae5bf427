"""The timer, the measured ceilings that times are compared with, and the GPU lock."""
