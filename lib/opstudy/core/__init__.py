"""The data types that every layer shares. Importing this package does not import torch."""
