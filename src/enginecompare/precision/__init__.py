"""Block Q: row files, the kernel, the panel scorers and their result files."""
