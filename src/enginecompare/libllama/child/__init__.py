"""What runs in the child process. It may import only the standard library."""
