"""One subpackage per operator: its Triton kernels, launch planning and autograd function."""
