# Compiles every C++ block of the README and docs/. extract.py says how.
find_package(Python3 REQUIRED COMPONENTS Interpreter)
file(GLOB pages CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/README.md" "${PROJECT_SOURCE_DIR}/docs/*.md")
if(NOT TARGET vrig OR NOT TARGET yoke::mpi OR NOT TARGET yoke::nccl)
  return() # Some blocks need each of these.
endif()

add_custom_command(OUTPUT blocks.cu DEPENDS extract.py ${pages}
  COMMAND Python3::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/extract.py" blocks.cu ${pages})
add_library(docs_blocks OBJECT EXCLUDE_FROM_ALL blocks.cu)
target_link_libraries(docs_blocks PRIVATE yoke::cuda yoke::mpi yoke::nccl)
target_compile_definitions(docs_blocks PRIVATE YOKE_SEPARATE_COMPILATION)
add_test(NAME docs COMMAND ${CMAKE_COMMAND} --build ${PROJECT_BINARY_DIR} --target docs_blocks)
