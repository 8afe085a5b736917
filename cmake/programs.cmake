# How yoke builds its own tests, examples and benchmarks. None of this reaches a consumer.

set(found_backends "")
foreach(backend cuda host mixed)
  if(TARGET yoke::${backend})
    list(APPEND found_backends ${backend})
  endif()
endforeach()
set(YOKE_BACKENDS "${found_backends}" CACHE STRING "The backends to build programs for")
option(YOKE_WARNINGS_AS_ERRORS "Fail on warnings in yoke's own programs" OFF)

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
if(cuda IN_LIST YOKE_BACKENDS OR mixed IN_LIST YOKE_BACKENDS)
  # PTX and the shared runtime, so that one binary runs on the virtual rig and on any card since Turing.
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES 75-virtual)
  endif()
  set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
  find_package(CUDAToolkit REQUIRED)
  if(NOT DEFINED CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER "${CUDAToolkit_NVCC_EXECUTABLE}")
  endif()
  enable_language(CUDA)
endif()

set_target_properties(yoke::plan PROPERTIES SYSTEM OFF)
add_library(yoke_warnings INTERFACE)
target_compile_options(yoke_warnings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra>")
if(YOKE_WARNINGS_AS_ERRORS)
  target_compile_options(yoke_warnings INTERFACE
    "$<$<COMPILE_LANGUAGE:CXX>:-Werror>" "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>")
endif()

# Makes one file of `name` that includes the sources. It lets a C++ compiler read .cu files for the
# host backend, and spares nvcc from parsing CUB once for each source.
function(yoke_unit result name backend)
  set(content "")
  set(extension cpp)
  foreach(source IN LISTS ARGN)
    cmake_path(ABSOLUTE_PATH source)
    string(APPEND content "#include \"${source}\" // NOLINT(bugprone-suspicious-include)\n")
    if(source MATCHES "\\.cu$" AND NOT backend STREQUAL host)
      set(extension cu)
    endif()
  endforeach()
  set(unit "${CMAKE_CURRENT_BINARY_DIR}/units/${name}_${backend}.${extension}")
  file(CONFIGURE OUTPUT "${unit}" CONTENT "${content}")
  set(${result} ${${result}} "${unit}" PARENT_SCOPE)
endfunction()

# The target NAME_BACKEND, which makes BACKEND/NAME in this binary folder.
function(yoke_program name backend)
  cmake_parse_arguments(arg "HEADER_ONLY" "" "SOURCES;UNITS;LIBRARIES" ${ARGN})
  if(arg_SOURCES)
    yoke_unit(arg_UNITS ${name} ${backend} ${arg_SOURCES})
  endif()
  add_executable(${name}_${backend} ${arg_UNITS})
  set(library yoke::compiled_${backend})
  if(arg_HEADER_ONLY)
    set(library yoke::${backend})
  endif()
  target_link_libraries(${name}_${backend} PRIVATE ${library} yoke_warnings ${arg_LIBRARIES})
  set_target_properties(${name}_${backend} PROPERTIES OUTPUT_NAME ${name}
    RUNTIME_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/${backend}")
endfunction()
