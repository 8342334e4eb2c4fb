# The native CPU kernels: the same sources, built once for each instruction set. They link to neither libtorch nor
# Python. Without a compiler the package is built without them, and the torch path runs.
cmake_minimum_required(VERSION 3.18)
project(quartet LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(WARNING "Neither GCC nor Clang was found, so the native CPU kernels are left out.")
  return()
endif()
find_package(Threads REQUIRED)

# Python reads the header too, and checks by this digest that a build was made from the same one.
set(header ${CMAKE_CURRENT_SOURCE_DIR}/server/quartet_server/kernels/cpu/src/api.h)
file(SHA256 ${header} header_digest)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
add_compile_definitions(HEADER_DIGEST="${header_digest}")

# Builds libquartet_<instruction_set>.so. The other arguments are the compiler flags that enable that instruction set.
function(add_kernels instruction_set)
  set(name quartet_${instruction_set})
  set(src server/quartet_server/kernels/cpu/src)
  set(sources adapters attention block experts kv linear mixers narrow pack plain resize sample self_attention threads
      widening)
  list(TRANSFORM sources REPLACE .+ "${src}/\\0.cpp")
  add_library(${name} MODULE ${sources})
  set_target_properties(${name} PROPERTIES PREFIX lib SUFFIX .so CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)
  target_compile_options(${name} PRIVATE -O3 -Wall -Wextra -ffp-contract=fast -fno-math-errno ${ARGN})
  target_link_libraries(${name} PRIVATE Threads::Threads)
  install(TARGETS ${name} LIBRARY DESTINATION quartet_server/kernels/cpu)
endfunction()

add_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512dq -mavx512bw -mavx512vl)
endif()
