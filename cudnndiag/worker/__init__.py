"""The child process: the only code that loads CUDA or cuDNN. It measures, and the parent judges."""
