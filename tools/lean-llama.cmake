# llama-cpp-python forces llama.cpp's "common" library on, yet never loads it. Included after
# llama.cpp's project() call, this shadows that choice and saves most of the compile time.
set(LLAMA_BUILD_COMMON OFF)
