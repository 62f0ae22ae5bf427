"""The Jupyter kernel of a batch, which ends when its parent does."""

from opstudy.engine.processes import exit_with_parent

if __name__ == "__main__":
    exit_with_parent()
    from ipykernel.kernelapp import launch_new_instance

    launch_new_instance()
