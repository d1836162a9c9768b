cmake_minimum_required(VERSION 3.26...3.30)
project(echodraft LANGUAGES CXX)

option(ECHODRAFT_WERROR "Treat compiler warnings as errors" OFF)
option(ECHODRAFT_KERNEL_TESTS "Build the kernels' own test and benchmark in place of the Python modules" OFF)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

if(NOT ECHODRAFT_KERNEL_TESTS)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module Development.SABIModule)
  find_package(nanobind CONFIG REQUIRED)
  # With nanobind's runtime in a package of its own, one build serves every Python from 3.10.
  set(MODULE_OPTIONS BACKEND_MODULE nanobind_backend NOMINSIZE NB_SUPPRESS_WARNINGS)
  nanobind_add_module(_core ${MODULE_OPTIONS} csrc/drafter/bindings.cpp)
  install(TARGETS _core LIBRARY DESTINATION echodraft)
endif()

if(WIN32)
  add_compile_definitions(NOMINMAX _CRT_SECURE_NO_WARNINGS)
endif()
if(MSVC)  # the kernels use GCC's and Clang's vector types, so on Windows they need clang++
  target_compile_options(_core PRIVATE /W3 $<$<BOOL:${ECHODRAFT_WERROR}>:/WX>)
  return()
endif()

# No multiply-add is fused unless the code says so: every processor must round alike, in the drafter and the kernels.
add_compile_options(-ffp-contract=off -fno-math-errno
  -Wall -Wextra -Wshadow -Wconversion $<$<BOOL:${ECHODRAFT_WERROR}>:-Werror>)
include_directories(csrc/kernels)
add_subdirectory(csrc/kernels)
find_package(Threads REQUIRED)

if(ECHODRAFT_KERNEL_TESTS)
  add_executable(test-kernels tests/native/kernels.cpp tests/native/chains.cpp ${KERNEL_OBJECTS})
  add_executable(limits EXCLUDE_FROM_ALL benchmarks/costs/limits.cpp ${KERNEL_OBJECTS})
  foreach(program test-kernels limits)
    target_link_libraries(${program} PRIVATE Threads::Threads)
  endforeach()
  # tests/same_logits.py sets this, to run whole models on an emulated processor.
  if(ECHODRAFT_LLAMA_SOURCES)
    add_executable(logits EXCLUDE_FROM_ALL tests/native/logits.cpp ${KERNEL_OBJECTS} $<TARGET_OBJECTS:hook>)
    target_link_libraries(logits PRIVATE llama Threads::Threads ${CMAKE_DL_LIBS})
    block()
      # Only the graphs are llama.cpp's, so the quickest build will do.
      set_directory_properties(PROPERTIES COMPILE_OPTIONS "-O0")
      set(BUILD_SHARED_LIBS ON)
      set(GGML_NATIVE OFF)
      set(GGML_OPENMP OFF)
      add_subdirectory(${ECHODRAFT_LLAMA_SOURCES} llama-build EXCLUDE_FROM_ALL SYSTEM)
    endblock()
  endif()
else()
  get_directory_property(OPTIONS COMPILE_OPTIONS)
  target_compile_options(_core PRIVATE ${OPTIONS})
  nanobind_add_module(_kernels ${MODULE_OPTIONS}
    csrc/kernels/bindings.cpp csrc/kernels/mapped_files.cpp ${KERNEL_OBJECTS} $<TARGET_OBJECTS:hook>)
  target_link_libraries(_kernels PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  install(TARGETS _kernels LIBRARY DESTINATION echodraft)
endif()
