# Included in llama-cpp-python's build, which otherwise compiles the helpers of llama.cpp's own programs and never uses them.
set(LLAMA_BUILD_COMMON OFF)
