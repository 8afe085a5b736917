# Defines yoke's targets from what the consumer's machine has. The source tree and the installed
# package share this file, so a target exists exactly where its dependencies do.

function(yoke_add_target name)
  add_library(yoke::${name} INTERFACE IMPORTED GLOBAL)
  target_link_libraries(yoke::${name} INTERFACE ${ARGN})
endfunction()

# CCCL comes from the parent project, the toolkit, an installed package, or else its repository.
# That is fetched at build time, and only if something links a backend.
function(yoke_add_cccl)
  if(TARGET CCCL::CUB)
    yoke_add_target(detail_cccl CCCL::CUB)
    return()
  endif()
  find_path(YOKE_CCCL_INCLUDE_DIR thrust/version.h HINTS ${CUDAToolkit_INCLUDE_DIRS}
    PATH_SUFFIXES cccl DOC "The folder that holds thrust/, cub/ and cuda/")
  set(folders "${YOKE_CCCL_INCLUDE_DIR}")
  yoke_add_target(detail_cccl)
  if(NOT YOKE_CCCL_INCLUDE_DIR)
    set(source "${FETCHCONTENT_SOURCE_DIR_YOKE_CCCL}")
    if(NOT source)
      set(source "${CMAKE_BINARY_DIR}/_deps/yoke_cccl-src")
      include(ExternalProject)
      ExternalProject_Add(yoke_cccl GIT_REPOSITORY https://github.com/NVIDIA/cccl.git GIT_TAG v3.0.1
        GIT_SHALLOW TRUE SOURCE_DIR "${source}" EXCLUDE_FROM_ALL TRUE
        UPDATE_COMMAND "" CONFIGURE_COMMAND "" BUILD_COMMAND "" INSTALL_COMMAND "")
      add_dependencies(yoke::detail_cccl yoke_cccl)
    endif()
    set(folders thrust cub libcudacxx/include)
    list(TRANSFORM folders PREPEND "${source}/")
    file(MAKE_DIRECTORY ${folders})
  endif()
  target_include_directories(yoke::detail_cccl INTERFACE ${folders})
endfunction()

# yoke::compiled_BACKEND is that backend with the functions that are not templates built once, in a
# static library. The consumer's own compiler builds it, and only if something links it.
function(yoke_add_compiled backend)
  set(library yoke_compiled_${backend})
  set(source "${CMAKE_CURRENT_BINARY_DIR}/yoke_compiled.cpp")
  file(CONFIGURE OUTPUT "${source}" CONTENT "#include <yoke/implementation.hpp>\n")
  add_library(${library} STATIC EXCLUDE_FROM_ALL "${source}")
  set_target_properties(${library} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_SCAN_FOR_MODULES OFF)
  # It copies the backend's settings, so that it is not tied to what the consumer's directory enables.
  set(of_backend "$<TARGET_PROPERTY:yoke::${backend},INTERFACE")
  target_include_directories(${library} SYSTEM PRIVATE "${of_backend}_INCLUDE_DIRECTORIES>")
  target_compile_definitions(${library} PRIVATE "${of_backend}_COMPILE_DEFINITIONS>")
  target_compile_options(${library} PRIVATE "${of_backend}_COMPILE_OPTIONS>")
  target_compile_features(${library} PRIVATE cxx_std_20)
  if(TARGET yoke_cccl)
    add_dependencies(${library} yoke_cccl)
  endif()
  target_link_libraries(${library} INTERFACE yoke::${backend})
  yoke_add_target(compiled_${backend} ${library})
  target_compile_definitions(yoke::compiled_${backend} INTERFACE YOKE_SEPARATE_COMPILATION)
endfunction()

function(yoke_define_targets include_dir)
  if(TARGET yoke::plan)
    return()
  endif()
  find_package(Threads REQUIRED GLOBAL)
  find_package(CUDAToolkit 12 QUIET GLOBAL)
  find_package(OpenMP QUIET GLOBAL COMPONENTS CXX)
  set(MPI_CXX_SKIP_MPICXX TRUE)
  find_package(MPI QUIET GLOBAL COMPONENTS CXX)
  set(nvcc "$<COMPILE_LANG_AND_ID:CUDA,NVIDIA>")

  yoke_add_target(plan)
  target_include_directories(yoke::plan INTERFACE "${include_dir}")
  target_compile_features(yoke::plan INTERFACE cxx_std_20)
  if(CMAKE_VERSION VERSION_LESS 3.25.2) # It does not know that nvcc has C++20.
    target_compile_options(yoke::plan INTERFACE "$<${nvcc}:-std=c++20>")
  else()
    # CMake rejects the feature in a directory that has not enabled CUDA, if another has.
    target_compile_features(yoke::plan INTERFACE "$<$<BOOL:$<CUDA_COMPILER_ID>>:cuda_std_20>")
  endif()

  yoke_add_cccl()
  yoke_add_target(detail_pool yoke::plan yoke::detail_cccl Threads::Threads)
  target_compile_options(yoke::detail_pool INTERFACE "$<${nvcc}:--extended-lambda>")

  if(CUDAToolkit_FOUND)
    # The runtime that CMake links for .cu files, so that a target of only .cpp files gets it too.
    set(is_shared "$<STREQUAL:$<UPPER_CASE:$<TARGET_PROPERTY:CUDA_RUNTIME_LIBRARY>>,SHARED>")
    yoke_add_target(cuda yoke::detail_pool ${CMAKE_DL_LIBS}
      "$<IF:${is_shared},CUDA::cudart,CUDA::cudart_static>")
    # A host-only call in a __host__ __device__ function makes a kernel compute nothing. The headers
    # make nvcc's warning an error from where they are included, and this does so for the whole file.
    target_compile_options(yoke::cuda INTERFACE "$<${nvcc}:--diag-error=20011,20013,20014,20015>")
    find_path(YOKE_NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
    find_library(YOKE_NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR})
    if(YOKE_NCCL_INCLUDE_DIR AND YOKE_NCCL_LIBRARY)
      yoke_add_target(nccl yoke::cuda "${YOKE_NCCL_LIBRARY}")
      target_include_directories(yoke::nccl INTERFACE "${YOKE_NCCL_INCLUDE_DIR}")
    endif()
  endif()

  if(OpenMP_CXX_FOUND)
    yoke_add_target(detail_openmp OpenMP::OpenMP_CXX)
    target_compile_options(yoke::detail_openmp INTERFACE "$<${nvcc}:-Xcompiler=${OpenMP_CXX_FLAGS}>")
    yoke_add_target(host yoke::detail_pool yoke::detail_openmp)
    target_compile_definitions(yoke::host INTERFACE
      YOKE_BACKEND_HOST THRUST_DEVICE_SYSTEM=THRUST_DEVICE_SYSTEM_OMP)
    if(CUDAToolkit_FOUND)
      yoke_add_target(mixed yoke::cuda yoke::detail_openmp)
      target_compile_definitions(yoke::mixed INTERFACE YOKE_BACKEND_MIXED)
    endif()
  endif()

  if(MPI_CXX_FOUND)
    yoke_add_target(mpi yoke::plan MPI::MPI_CXX)
  endif()

  foreach(backend cuda host mixed)
    if(TARGET yoke::${backend})
      yoke_add_compiled(${backend})
    endif()
  endforeach()

  if(TARGET yoke::cuda)
    yoke_add_target(yoke yoke::cuda)
    yoke_add_target(compiled yoke::compiled_cuda)
  elseif(TARGET yoke::host)
    yoke_add_target(yoke yoke::host)
    yoke_add_target(compiled yoke::compiled_host)
  else()
    message(WARNING "yoke found neither a CUDA toolkit nor OpenMP, so it offers only yoke::plan.")
  endif()
endfunction()
