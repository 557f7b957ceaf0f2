"""llama.cpp, through its Python bindings or its own server."""
