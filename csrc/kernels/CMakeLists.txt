# The kernels without ggml or Python, so that tests can also build them for sanitizers and for other processors.
# Common code is linked first, so that any inline function which several files share is the copy that runs anywhere.
add_library(kernels OBJECT
  cases.cpp codebooks.cpp dispatch.cpp pack.cpp memory.cpp portable_math.cpp scalar.cpp short_list.cpp weights.cpp
  ops/attention.cpp ops/chain.cpp ops/matmul.cpp ops/recurrence.cpp ops/routes.cpp ops/rows/rope.cpp ops/visibility.cpp)
set_target_properties(kernels PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
set(KERNEL_OBJECTS $<TARGET_OBJECTS:kernels>)

# What puts them into llama.cpp's graphs.
add_library(hook OBJECT EXCLUDE_FROM_ALL
  ggml/api.cpp ggml/hook.cpp ggml/hybrid_memory.cpp ggml/links.cpp ggml/open_chain.cpp ggml/plan.cpp
  ggml/recurrent_graph.cpp ggml/rewriter.cpp ggml/schedule.cpp ggml/trees.cpp ggml/patterns/attention.cpp
  ggml/patterns/chain.cpp ggml/patterns/matmul.cpp ggml/patterns/recurrence.cpp ggml/patterns/short_list.cpp)
set_target_properties(hook PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)

function(instruction_set name source)
  add_library(${name} OBJECT ${source})
  target_compile_options(${name} PRIVATE ${ARGN} ${ECHODRAFT_SIMD_FLAGS})
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  set(KERNEL_OBJECTS ${KERNEL_OBJECTS} $<TARGET_OBJECTS:${name}> PARENT_SCOPE)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  instruction_set(avx2 avx2.cpp ${AVX2})
  instruction_set(avx_vnni avx2.cpp ${AVX2} -mavxvnni -DECHODRAFT_VNNI)
  instruction_set(avx512 avx512.cpp ${AVX512})
  instruction_set(avx512_vnni avx512.cpp ${AVX512} -mavx512vnni -DECHODRAFT_VNNI)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  instruction_set(neon neon.cpp -march=armv8.2-a+dotprod)
  instruction_set(neon_i8mm neon.cpp -march=armv8.2-a+dotprod+i8mm -DECHODRAFT_I8MM)
endif()
set(KERNEL_OBJECTS ${KERNEL_OBJECTS} PARENT_SCOPE)
