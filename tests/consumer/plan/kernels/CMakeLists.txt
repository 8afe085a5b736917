enable_language(CUDA)
file(WRITE "${CMAKE_CURRENT_BINARY_DIR}/kernel.cu" "static_assert(__cplusplus >= 202002);\n")
add_library(kernels OBJECT "${CMAKE_CURRENT_BINARY_DIR}/kernel.cu")
target_link_libraries(kernels PRIVATE yoke::plan)
