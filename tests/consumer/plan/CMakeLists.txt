# A C++ project that links only yoke::plan, and enables CUDA only in a subdirectory.
cmake_minimum_required(VERSION 3.25)
project(planner LANGUAGES CXX)

add_subdirectory("${YOKE_FOLDER}" yoke)
add_subdirectory(kernels)
add_executable(planner planner.cpp)
target_link_libraries(planner PRIVATE yoke::plan)

file(WRITE "${PROJECT_BINARY_DIR}/needs_cccl.cpp" "#include <fetched.h>\nint main() { return FETCHED; }\n")
add_executable(needs_cccl EXCLUDE_FROM_ALL "${PROJECT_BINARY_DIR}/needs_cccl.cpp")
target_link_libraries(needs_cccl PRIVATE yoke::host)
