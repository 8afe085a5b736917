# The programs that tests/hardware puts in a bundle, and a test of that bundle on the rig.
if(NOT TARGET tests_mixed)
  return()
endif()
find_package(benchmark REQUIRED)

set(hardware_tests operations.cu reducers.cu interop.cu large.cu)
if(TARGET yoke::nccl)
  list(APPEND hardware_tests nccl.cu)
endif()
yoke_program(hardware mixed SOURCES ${hardware_tests}
  LIBRARIES test_main $<TARGET_NAME_IF_EXISTS:yoke::nccl>)
yoke_program(figures mixed SOURCES ../../bench/mixed.cu ../../bench/kernels.cu
  LIBRARIES benchmark::benchmark_main)

set(native ${CMAKE_CUDA_ARCHITECTURES})
list(FILTER native EXCLUDE REGEX "-virtual$")
list(TRANSFORM native REPLACE "-real$" "")
list(JOIN native " " native)
add_executable(probe probe.cu)
target_link_libraries(probe PRIVATE yoke_warnings CUDA::cudart)
target_compile_definitions(probe PRIVATE "YOKE_NATIVE_ARCHITECTURES=\"${native}\"")
add_executable(survey survey.cu)
find_package(Threads REQUIRED)
# It includes none of yoke, but yoke::plan knows how to ask each CMake for C++20.
target_link_libraries(survey PRIVATE yoke::plan yoke_warnings CUDA::cudart Threads::Threads)

# Each program has its target's name in the bundle.
set(programs probe survey info_cuda train_cuda tests_cuda tests_mixed hardware_mixed figures_mixed)
if(TARGET cluster_cuda)
  list(APPEND programs cluster_cuda)
endif()
# These benchmarks take minutes to compile, so only the `hardware` preset has them.
if(CMAKE_BUILD_TYPE STREQUAL Hardware AND TARGET yoke::nccl)
  yoke_program(timings cuda SOURCES ../../bench/split.cu ../../bench/collectives.cu ../../bench/steps.cu
    LIBRARIES benchmark::benchmark_main yoke::nccl)
  list(APPEND programs timings_cuda)
endif()
add_custom_target(bundle_programs)
add_dependencies(bundle_programs ${programs})

set(paths "")
foreach(program IN LISTS programs)
  string(APPEND paths "[${program}]=\"$<TARGET_FILE:${program}>\" ")
endforeach()
file(STRINGS "${YOKE_CCCL_INCLUDE_DIR}/thrust/version.h" cccl REGEX "^#define THRUST_VERSION [0-9]+")
string(REGEX MATCH "[0-9]+" cccl "${cccl}")
list(JOIN portable " " portable_tests)
list(JOIN portable_mixed " " mixed_tests)
file(GENERATE OUTPUT manifest.sh CONTENT "# What tests/hardware needs to know of this build.
declare -A programs=(${paths})
portable_tests='${portable_tests}'
mixed_tests='${mixed_tests}'
native_architectures='${native}'
cuda_version='${CUDAToolkit_VERSION}'
cccl_version='${cccl}'
has_nccl='$<TARGET_EXISTS:yoke::nccl>'
compiler='${CMAKE_CXX_COMPILER}'
")

add_script_test(bundle check "${PROJECT_BINARY_DIR}")

add_test(NAME empty_filter COMMAND plan_tests "--test-case=no test has this name")
set_tests_properties(empty_filter PROPERTIES WILL_FAIL ON)
