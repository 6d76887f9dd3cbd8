cmake_minimum_required(VERSION 3.18)
project(lorikeet LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR "Lorikeet needs a C++20 compiler. Install one with 'apt install g++', "
                      "'dnf install gcc-c++' or, on macOS, 'xcode-select --install'.")
endif()
enable_language(CXX)

option(LORIKEET_CHECKED "Build for testing: sanitizers, and emulated AVX-512 and AMX variants" OFF)
option(LORIKEET_BINDINGS "Build the Python module; off to cross-compile the kernels alone" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(SOURCES ${CMAKE_CURRENT_SOURCE_DIR}/kernels/csrc)

# Contraction would let the compiler round two tile shapes differently; see isa/vector.h.
add_compile_options(-ffp-contract=off -fno-math-errno -fno-strict-aliasing)
if(LORIKEET_CHECKED)
  add_compile_definitions(LORIKEET_CHECKED)
  add_compile_options(-O1 -g1 -fsanitize=address)
  add_link_options(-fsanitize=address)
endif()

find_package(Threads REQUIRED)
add_library(core STATIC ${SOURCES}/attention_plan.cpp ${SOURCES}/experts.cpp ${SOURCES}/machine.cpp
                        ${SOURCES}/pages.cpp ${SOURCES}/program.cpp ${SOURCES}/recurrent.cpp
                        ${SOURCES}/thread_pool.cpp ${SOURCES}/weights.cpp)
target_compile_options(core PRIVATE -Wall -Wextra)
target_link_libraries(core PUBLIC Threads::Threads)

# One build of the kernels for each instruction set; machine.cpp picks among them at run time.
function(add_variant name)
  add_library(${name} OBJECT ${SOURCES}/isa/kernels.cpp)
  target_compile_definitions(${name} PRIVATE LORIKEET_ISA=${name})
  target_compile_options(${name} PRIVATE -Wall -Wextra ${ARGN})
  target_sources(core PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_variant(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT CMAKE_OSX_ARCHITECTURES MATCHES "arm64")
  set(AVX2 -mavx2 -mfma)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprfchw)
  target_compile_definitions(core PRIVATE LORIKEET_X86_VARIANTS)
  add_variant(avx2 ${AVX2})
  add_variant(avx512 ${AVX512})
  add_variant(avx512_vnni ${AVX512} -mavx512vnni)
  set(AVX512_BF16 ${AVX512} -mavx512vnni -mavx512bf16 -DLORIKEET_BF16_DOT)
  add_variant(avx512_bf16 ${AVX512_BF16})
  if(LORIKEET_CHECKED)
    # AVX-512's tiles and rounding in plain instructions, so that they are tested on any processor.
    set(EMULATED -DLORIKEET_EMULATED -mfma -Wno-psabi)
    add_variant(avx512_emulated ${EMULATED})
    add_variant(avx512_bf16_emulated ${EMULATED} -DLORIKEET_BF16_DOT)
    # This stands in for AMX even where the processor has it, since the sanitizer can't see a tile's reads.
    add_variant(amx_emulated ${EMULATED} -DLORIKEET_BF16_DOT -DLORIKEET_AMX)
  elseif(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    include(CheckCXXSourceCompiles)
    check_cxx_source_compiles("int main() { asm(\"tdpbf16ps %tmm2, %tmm1, %tmm0\"); }" LORIKEET_ASSEMBLES_AMX)
    if(LORIKEET_ASSEMBLES_AMX)
      target_compile_definitions(core PRIVATE LORIKEET_AMX_VARIANT)
      add_variant(amx ${AVX512_BF16} -DLORIKEET_AMX)
    endif()
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # On macOS the portable build has the dot product already.
  target_compile_definitions(core PRIVATE LORIKEET_ARM_VARIANTS)
  add_variant(neon_dot -march=armv8.2-a+dotprod)
endif()

if(LORIKEET_BINDINGS)
  find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
  if(NOT Python_FOUND)
    message(FATAL_ERROR "Lorikeet needs Python's headers. Install them with 'apt install python3-dev' "
                        "or 'dnf install python3-devel'.")
  endif()
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NOMINSIZE NOSTRIP ${SOURCES}/module.cpp)
  target_link_libraries(_native PRIVATE core)
  install(TARGETS _native LIBRARY DESTINATION lorikeet_kernels)
endif()
