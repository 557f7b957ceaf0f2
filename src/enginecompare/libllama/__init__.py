"""Any build of llama.cpp's shared library, driven in a child process with no header and no compiler."""
