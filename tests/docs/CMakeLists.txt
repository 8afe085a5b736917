# Runs every C++ block of the README and docs/ on the rig. extract.py says how.
find_package(Python3 REQUIRED COMPONENTS Interpreter)
file(GLOB pages CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/README.md" "${PROJECT_SOURCE_DIR}/docs/*.md")
if(NOT TARGET vrig OR NOT TARGET yoke::mpi OR NOT TARGET yoke::nccl)
  return() # Some blocks need each of these.
endif()

set(checks "${CMAKE_CURRENT_SOURCE_DIR}/checks.md")
add_custom_command(OUTPUT blocks.cu DEPENDS extract.py ${checks} ${pages}
  COMMAND Python3::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/extract.py" blocks.cu ${checks} ${pages})
add_executable(docs_blocks blocks.cu $<TARGET_OBJECTS:test_main>)
target_link_libraries(docs_blocks PRIVATE yoke::compiled_cuda yoke::mpi yoke::nccl doctest::doctest)
add_script_test(docs.pages ../cluster/on-ranks "rtx4090 rtx3080" $<TARGET_FILE:docs_blocks>
  --test-case-exclude=cluster.md)
add_script_test(docs.cluster ../cluster/on-ranks "rtx4090 rtx3080|t4" $<TARGET_FILE:docs_blocks>
  --test-case=cluster.md)
