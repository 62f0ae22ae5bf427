"""Cases imported from the commands in a log or from the calls that a model makes."""
