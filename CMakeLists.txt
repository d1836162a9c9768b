cmake_minimum_required(VERSION 3.18...3.30)
project(echodraft LANGUAGES CXX)

option(ECHODRAFT_WERROR "Treat compiler warnings as errors" OFF)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS csrc/drafter/bindings.cpp)

if(MSVC)
  target_compile_options(_core PRIVATE /W3 $<$<BOOL:${ECHODRAFT_WERROR}>:/WX>)
else()
  # No fused multiply-add: workers on different processors must round alike to propose the same tokens.
  target_compile_options(_core PRIVATE -ffp-contract=off -fno-math-errno
    -Wall -Wextra -Wshadow -Wconversion $<$<BOOL:${ECHODRAFT_WERROR}>:-Werror>)
endif()

install(TARGETS _core LIBRARY DESTINATION echodraft)
